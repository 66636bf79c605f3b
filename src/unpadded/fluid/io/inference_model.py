"""Inference models: a folder with a program, `__model__`, and its parameters."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unpadded.fluid.compiler import plain_program
from unpadded.fluid.errors import refuse
from unpadded.fluid.executor import Executor
from unpadded.fluid.framework import Program
from unpadded.fluid.io import program_desc
from unpadded.fluid.io.atomic import committed_path, write_files
from unpadded.fluid.io.checkpoints import PathLike, encode_vars, load_vars, reading
from unpadded.fluid.io.exporting import to_desc
from unpadded.fluid.io.importing import to_program
from unpadded.fluid.variable import Variable, name_of_variable


def save_inference_model(
    dirname: PathLike,
    feeded_var_names: str | Sequence[str],
    target_vars: Variable | Sequence[Variable],
    executor: Executor,
    main_program: Program | None = None,
    model_filename: str | None = None,
    params_filename: str | None = None,
    export_for_deployment: bool = True,
    program_only: bool = False,
) -> list[str]:
    """Saves what leads from the feeds to the targets, with dropout off. Returns their names."""
    program = plain_program(main_program)
    feeds, fetches = (
        [*map(name_of_variable, [given] if isinstance(given, (str, Variable)) else given)]
        for given in (feeded_var_names, target_vars)
    )
    if not fetches:
        raise ValueError("An inference model needs at least one of target_vars.")
    block = program.global_block()
    desc = to_desc(program, [block.var(name).name for name in feeds], fetches)
    stored = [
        v for v in block.vars.values() if v.name in desc.vars and desc.vars[v.name].persistable
    ]
    model, combined = _file_names(model_filename, params_filename)
    files = {} if program_only else encode_vars(stored, combined)
    if model in files:
        raise ValueError(f"The program and a parameter would both be saved as {model}.")
    write_files(Path(dirname), {**files, model: [program_desc.encode(desc)]})
    return fetches


def load_inference_model(
    dirname: PathLike,
    executor: Executor,
    model_filename: str | None = None,
    params_filename: str | None = None,
    pserver_endpoints: None = None,
) -> list[Any]:
    """The program, the names of its feeds and its fetches. The parameters go to the global scope.

    It runs no code from the files, and follows no name or link out of `dirname`.
    """
    refuse("load_inference_model", pserver_endpoints=pserver_endpoints)
    folder, (model, combined) = Path(dirname), _file_names(model_filename, params_filename)
    if not folder.is_dir():
        raise ValueError(f"There is no folder {folder}, so there is no inference model to load.")
    _check_files(folder, [model], "model_filename")
    with reading(folder, model, "Check that the file is whole") as data:
        program, feeds, fetches = to_program(program_desc.decode(data), str(folder / model))
    stored = program.all_parameters()
    if stored:
        _check_files(
            folder, [combined] if combined else [v.name for v in stored], "params_filename"
        )
        load_vars(executor, folder, vars=stored, filename=combined)
    return [program, feeds, fetches]


def _file_names(model: str | None, params: str | None) -> tuple[str, str | None]:
    return os.path.basename(model or "__model__"), params and os.path.basename(params)


def _check_files(folder: Path, names: Sequence[str], argument: str) -> None:
    for name in names:
        path = Path(os.path.realpath(committed_path(folder, name)))
        if not path.is_relative_to(folder.resolve()):
            raise ValueError(f"{folder / name} links out of the model's folder. Copy the file in.")
        if not os.path.isfile(path):
            raise FileNotFoundError(
                f"{folder} has no file {name}. If the model was saved with a {argument}, pass it."
            )
