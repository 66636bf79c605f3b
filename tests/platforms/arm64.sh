#!/bin/sh
# Runs pytest as on arm64 Linux, under QEMU, from x86-64 Linux: `arm64.sh PYTEST_ARGUMENTS`.
# The first run fills .arm64/ from conda-forge and PyPI. Nothing is installed outside it.
set -eu
cd "$(dirname "$0")/../.."
root=$PWD/.arm64
guest=3.12

wheels() {
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --upgrade --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --python-version $guest --target "$root/wheels" "$@"
}

packages() {
    micromamba create --quiet --yes --root-prefix "$root/downloads" \
        --override-channels --channel conda-forge "$@"
}

set_up() {
    if [ "$(uname -sm)" != "Linux x86_64" ] || ! command -v micromamba >/dev/null; then
        echo "The arm64 emulator needs x86-64 Linux, with micromamba on the PATH." >&2
        exit 1
    fi
    echo "Setting up an arm64 emulator in $root"
    rm -rf "$root"
    packages --prefix "$root/tools" qemu-execve-aarch64 gcc_impl_linux-aarch64
    packages --prefix "$root/python" --platform linux-aarch64 python=$guest libstdcxx
    rm -rf "$root/downloads"
    # Later releases for arm64 need CUDA's libraries. So would this one's dependencies, since pip
    # reads their conditions for the machine that it runs on.
    wheels --no-deps 'torch==2.10.*'
    wheels filelock fsspec jinja2 networkx sympy typing-extensions
    wheels llvmlite numpy tqdm 'pytest~=9.1.1'
    mkdir "$root/bin"
    # The tests build C with `cc`, so that is the cross-compiler, which needs no emulation.
    ln -s ../tools/bin/aarch64-conda-linux-gnu-gcc "$root/bin/cc"
    ln -s ../tools/bin/aarch64-conda-linux-gnu-nm "$root/bin/nm"
    # This script is Python's `sys.executable` too, so that its child processes are emulated.
    cat >"$root/bin/python" <<'END'
#!/bin/sh
root=${0%/bin/python}
export PYTHONHOME="$root/python" LD_LIBRARY_PATH="$root/python/lib"
exec "$root/tools/bin/qemu-execve-aarch64" -L "$root/tools/aarch64-conda-linux-gnu/sysroot" \
    -0 "$0" "$root/python/bin/python" "$@"
END
    chmod +x "$root/bin/python"
    cp tests/platforms/arm64.sh "$root/made-by"
}

cmp -s tests/platforms/arm64.sh "$root/made-by" || set_up

export QEMU_CPU="${QEMU_CPU:-neoverse-n1}" OMP_WAIT_POLICY=passive
export PATH="$root/bin:$PATH" PYTHONPATH="$PWD/src:$root/wheels" PYTHONNOUSERSITE=1
exec "$root/bin/python" -m pytest "$@"
