"""Measures unpadded beside its peers, and rewrites the tables of docs/performance.md."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from time import perf_counter

import torch

from benchmarks.machine import caption
from benchmarks.report.page import DOCS, publish
from benchmarks.timing import QUICK, Effort

# The module and the function of each. One that cannot be imported does not stop the others.
SECTIONS = {
    "machine": ("machine", "describe"),
    "lstm": ("builtin", "lstm"),
    "peak": ("builtin", "peak"),
    "bfloat16": ("builtin", "bfloat16"),
    "layers": ("builtin", "layers"),
    "zoo": ("zoo", "measure"),
    "host": ("zoo", "on_the_host"),
    "brief": ("zoo", "briefly_on_the_host"),
    "shapes": ("shapes", "measure"),
    "narrow": ("narrow", "measure"),
    "runtimes": ("runtimes", "measure"),
    "frames": ("frames", "measure"),
    "streams": ("frames", "on_two_threads"),
    "decoding": ("decoding", "measure"),
    "graphs": ("deployment", "whole_graphs"),
    "roads": ("deployment", "roads"),
    "attention": ("attention", "measure"),
    "equal": ("builtin", "equal"),
    "tiny": ("builtin", "tiny"),
    "warm": ("warm", "measure"),
    "startup": ("startup", "measure"),
    "substeps": ("startup", "substeps"),
    "memory": ("memory", "peak"),
    "growth": ("memory", "growth"),
    "fluid": ("dynamic_rnn", "measure"),
    "utilities": ("utilities", "summarize"),
}


def main(arguments: Sequence[str] | None = None, docs: Path = DOCS) -> int:
    """A missed target is a finding. Only a section that breaks makes the exit status 1."""
    options = _parse(arguments)
    effort = (QUICK if options.quick else Effort())._replace(first_seed=options.seed)
    verdicts, broken, start = [], [], perf_counter()
    for section in options.sections or SECTIONS:
        (module, function), section_start = SECTIONS[section], perf_counter()
        print(f"\n## {section}\n", flush=True)
        torch.manual_seed(options.seed)
        try:
            table = getattr(import_module(f"benchmarks.{module}"), function)(effort)
        except Exception:
            traceback.print_exc()
            broken.append(section)
            continue
        print(f"{table.markdown()}\n\n({perf_counter() - section_start:.0f} s)", flush=True)
        verdicts += [row.is_met for row in table.rows if row.is_met is not None]
        if not options.quick:
            publish(section, table, caption(effort), docs)
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met, in {perf_counter() - start:.0f} s.")
    if broken:
        print(f"These broke, and keep their old figures: {', '.join(broken)}.", file=sys.stderr)
    return int(bool(broken))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = ", ".join(SECTIONS)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"{names} (default: all)")
    parser.add_argument("--quick", action="store_true", help="one round each, and write nothing")
    parser.add_argument("--seed", type=int, default=0, help="picks the batches")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {names}")
    return options


if __name__ == "__main__":
    sys.exit(main())
