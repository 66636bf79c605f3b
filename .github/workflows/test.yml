name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # A CPU build sorts above the CUDA build of the same release, which is several gigabytes.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  pinned:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-latest, python: "3.10" }
          - { system: ubuntu-latest, python: "3.13" }
          - { system: ubuntu-24.04-arm, python: "3.13" }
          - { system: macos-latest, python: "3.13" }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      - run: .ci/run

  # The Makefile needs a POSIX system, so these are the tests of `make test`, written out.
  windows:
    runs-on: windows-latest
    timeout-minutes: 45
    env:
      OMP_WAIT_POLICY: passive
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      - run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - run: python -m pytest --numprocesses 2 -m "not slow"
      - run: python tests/platforms/older_x86.py

  other-torch:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: oldest, python: "3.10", torch: "torch==2.10.*" }
          - { name: newest, python: "3.13", torch: "torch" }
    name: ${{ matrix.name }} torch
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: echo '${{ matrix.torch }}' > constraints.txt
      - run: make .venv/.dev-installed
      # No mypy here: torch's annotations differ from one release to the next.
      - run: .venv/bin/pytest
