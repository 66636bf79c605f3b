"""Reads the arguments and runs a subcommand."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from unpadded import __version__, load
from unpadded.cli.demo import run_demo
from unpadded.cli.info import print_info
from unpadded.cli.text import TextError, python_documentation, read_sequences

_INTERRUPTED = 130  # what a shell reports for a command that Ctrl-C ended


class _ExportError(Exception):
    """The user's file or options are at fault."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The sample is in the file's alphabet, which the terminal's encoding may lack.
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        arguments.run(arguments)
    except (TextError, _ExportError) as error:
        print(f"unpadded: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _demo(arguments: argparse.Namespace) -> None:
    file = arguments.file
    sequences = python_documentation() if file is None else read_sequences(file)
    source = "Python's documentation" if file is None else file.name
    run_demo(sequences, source, steps=arguments.steps, seed=arguments.seed)


def _export(arguments: argparse.Namespace) -> None:
    folder, name = (
        arguments.folder,
        arguments.file.stem if arguments.name is None else arguments.name,
    )
    try:
        load(arguments.file).export_c(folder, name, arguments.cpu)
    except (OSError, ValueError) as error:
        raise _ExportError(error) from None
    print(f"wrote {folder / name}.h and {folder / name}.o")


def _info(_: argparse.Namespace) -> None:
    print_info()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="unpadded", description="Recurrence over ragged batches, for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"unpadded {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    summary = "train a character model with a LayerNorm LSTM, and time it"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="UTF-8 or UTF-16 text, one sequence a line (default: Python's own documentation)",
    )
    demo.add_argument(
        "--steps", type=_steps, default=500, help="batches to train on (default: %(default)s)"
    )
    demo.add_argument("--seed", type=_seed, default=0, help="random seed (default: %(default)s)")
    demo.set_defaults(run=_demo)

    summary = "write a C header and an object file for a saved step"
    export = commands.add_parser("export", help=summary, description=summary)
    export.add_argument("file", type=Path, metavar="FILE", help="what FrozenStep.save wrote")
    export.add_argument("--folder", type=Path, default=Path(), help="(default: the current one)")
    export.add_argument("--name", help="a C identifier (default: FILE's own, without its suffix)")
    export.add_argument("--cpu", help="such as x86-64-v3 (default: this machine's)")
    export.set_defaults(run=_export)

    summary = "print versions, vector width, threads and the cache folder"
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=_info)
    return parser


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"must be a whole number below 2**64, not {text!r}")
    return int(text)
