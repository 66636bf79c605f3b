"""Saving the global scope's variables in Paddle's formats, and loading them.

A load reads and checks every variable before it sets the first.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unpadded.fluid.compiler import plain_program
from unpadded.fluid.dtypes import name_of
from unpadded.fluid.executor import Executor
from unpadded.fluid.framework import Program
from unpadded.fluid.io import pickle_file, tensor_file
from unpadded.fluid.io.atomic import committed_path, write_files
from unpadded.fluid.io.tensor_file import Record
from unpadded.fluid.lod_tensor import from_numpy
from unpadded.fluid.scope import global_scope
from unpadded.fluid.values import Value, levels_of, nest, rows_of
from unpadded.fluid.variable import Parameter, Variable, check_variable

PathLike = str | os.PathLike[str]
Predicate = Callable[[Variable], bool]


def is_parameter(var: Variable) -> bool:
    return isinstance(var, Parameter)


def is_persistable(var: Variable) -> bool:
    return var.persistable


def save_vars(
    executor: Executor,
    dirname: PathLike,
    main_program: Program | None = None,
    vars: Iterable[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> None:
    """Writes a file for each variable, or with `filename`, one for all, sorted by name."""
    chosen = _choose(main_program, vars, predicate)
    if filename is None:
        write_files(Path(dirname), encode_vars(chosen, None))
    else:
        path = Path(dirname, filename)
        write_files(path.parent, encode_vars(chosen, path.name))


def encode_vars(variables: Iterable[Variable], filename: str | None) -> dict[str, Iterable[bytes]]:
    files: dict[str, Iterable[bytes]] = {
        variable.name: tensor_file.encode(_record(variable))
        for variable in _choose(None, variables, None)
    }
    return files if filename is None else {filename: chain(*files.values())}


def load_vars(
    executor: Executor | None,
    dirname: PathLike,
    main_program: Program | None = None,
    vars: Iterable[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> None:
    chosen = _choose(main_program, vars, predicate)
    values: dict[str, Value] = {}
    if filename is None:
        files = [(Path(dirname), variable.name, [variable]) for variable in chosen]
    else:
        path = Path(dirname, filename)
        files = [(path.parent, path.name, chosen)]
    for folder, name, variables in files:
        with reading(folder, name) as data:
            reader = tensor_file.Reader(data)
            values |= {variable.name: _fitted(variable, reader.record()) for variable in variables}
            reader.finish()
    _assign(values, executor)


def save_params(
    executor: Executor,
    dirname: PathLike,
    main_program: Program | None = None,
    filename: str | None = None,
) -> None:
    save_vars(executor, dirname, main_program, None, is_parameter, filename)


def load_params(
    executor: Executor,
    dirname: PathLike,
    main_program: Program | None = None,
    filename: str | None = None,
) -> None:
    load_vars(executor, dirname, main_program, None, is_parameter, filename)


def save_persistables(
    executor: Executor,
    dirname: PathLike,
    main_program: Program | None = None,
    filename: str | None = None,
) -> None:
    """Saves the optimizer's state as well as the parameters."""
    save_vars(executor, dirname, main_program, None, is_persistable, filename)


def load_persistables(
    executor: Executor,
    dirname: PathLike,
    main_program: Program | None = None,
    filename: str | None = None,
) -> None:
    load_vars(executor, dirname, main_program, None, is_persistable, filename)


def save(program: Program, model_path: PathLike) -> None:
    """Writes the parameters to `<model_path>.pdparams`, and the optimizer's state to `.pdopt`."""
    if not os.path.basename(model_path):
        raise ValueError(f"model_path must end in a prefix for the files, but is {model_path!r}.")
    path = Path(model_path)
    files = {
        path.name + suffix: pickle_file.encode({v.name: _record(v).array for v in variables})
        for suffix, variables in _by_suffix(program).items()
    }
    write_files(path.parent, files)


def load(
    program: Program,
    model_path: PathLike,
    executor: Executor | None = None,
    var_list: Sequence[Variable] | None = None,
) -> None:
    """Loads what `save` wrote. Failing that, `model_path` is a folder or a file of `save_vars`."""
    path = _without_suffix(model_path)
    if not committed_path(path.parent, f"{path.name}.pdparams").exists() and path.exists():
        if path.is_dir():
            return load_vars(executor, path, program, var_list, is_persistable)
        return load_vars(executor, path.parent, program, var_list, is_persistable, path.name)
    wanted = None if var_list is None else {variable.name for variable in var_list}
    values: dict[str, Value] = {}
    for suffix, variables in _by_suffix(program).items():
        if variables := [v for v in variables if wanted is None or v.name in wanted]:
            with reading(path.parent, path.name + suffix) as data:
                values |= _select(pickle_file.decode(data), variables)
    _assign(values, executor)


def get_program_parameter(program: Program) -> list[Variable]:
    return [*filter(is_parameter, program.list_vars())]


def get_program_persistable_vars(program: Program) -> list[Variable]:
    return [*filter(is_persistable, program.list_vars())]


def load_program_state(model_path: PathLike) -> dict[str, NDArray[Any]]:
    """The arrays that `save` wrote, by name."""
    path = _without_suffix(model_path)
    arrays: dict[str, NDArray[Any]] = {}
    for name in (f"{path.name}.pdparams", f"{path.name}.pdopt"):
        if name.endswith("params") or committed_path(path.parent, name).exists():
            with reading(path.parent, name) as data:
                arrays |= pickle_file.decode(data)
    return {name: array.copy() for name, array in arrays.items()}


def set_program_state(program: Program, state_dict: Mapping[str, NDArray[Any]]) -> None:
    """Sets the persistable variables that `state_dict` names, and warns of its other names."""
    chosen = [v for v in get_program_persistable_vars(program) if v.name in state_dict]
    _assign(_select(state_dict, chosen), None)
    if unused := sorted(state_dict.keys() - {variable.name for variable in chosen}):
        warnings.warn(f"The program has no use for {', '.join(unused)}.", stacklevel=2)


def _by_suffix(program: Program) -> dict[str, list[Variable]]:
    return {
        ".pdparams": _choose(program, None, is_parameter),
        ".pdopt": _choose(program, None, lambda v: v.persistable and v.role == "optimize"),
    }


def _without_suffix(model_path: PathLike) -> Path:
    path = Path(model_path)
    return path.with_suffix("") if path.suffix in (".pdparams", ".pdopt", ".pdmodel") else path


def _choose(
    program: Program | None, variables: Iterable[Variable] | None, predicate: Predicate | None
) -> list[Variable]:
    if variables is None:
        variables = filter(predicate, plain_program(program).list_vars())
    return sorted((check_variable(v, "Each of vars") for v in variables), key=lambda v: v.name)


def _record(variable: Variable) -> Record:
    value = global_scope().tensor(variable.name).value
    lod = tuple(level.offsets.numpy() for level in levels_of(value))
    return Record(rows_of(value).numpy(force=True), lod)


@contextmanager
def reading(
    folder: Path,
    name: str,
    advice: str = "Check that the file is whole, and that this program is the one that saved it",
) -> Iterator[bytes]:
    data = committed_path(folder, name).read_bytes()
    try:
        yield data
    except ValueError as error:
        raise ValueError(
            f"Cannot load {folder / name}: {str(error).rstrip('.')}. Nothing was loaded. {advice}."
        ) from None


def _select(arrays: Mapping[str, NDArray[Any]], variables: Sequence[Variable]) -> dict[str, Value]:
    if missing := [variable.name for variable in variables if variable.name not in arrays]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    return {v.name: _fitted(v, Record(arrays[v.name])) for v in variables}


def _fitted(variable: Variable, record: Record) -> Value:
    array = record.array
    if array.dtype.name != name_of(variable.dtype) or not variable.spec.admits(array.shape):
        raise ValueError(
            f"{variable.name} is {variable.spec} in the program, but "
            f"{array.dtype.name}{list(array.shape)} in the file"
        )
    if len(record.lod) != variable.lod_level:
        raise ValueError(f"{variable.name} has {len(record.lod)} LoD levels in the file")
    return nest(from_numpy(np.array(array, order="C")), record.lod)


def _assign(values: Mapping[str, Value], executor: Executor | None) -> None:
    scope, device = global_scope(), executor.place.device if executor else torch.device("cpu")
    placed = {name: value.to(device) for name, value in values.items()}
    for name, value in placed.items():
        (scope.find_var(name) or scope.var(name)).tensor.hold(value)
