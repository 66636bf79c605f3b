"""All that the library needs of dynamo's insides. It is imported only while dynamo traces.

`nonstrict_trace` would do for `call_as_one_node`, but it takes a `Ragged` apart as a pytree, which
hides the offsets. It also takes no function, slice or closure.
"""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch._dynamo import config, exc, variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import speculate_subgraph
from torch._dynamo.variables.tensor import SymNodeVariable

from unpadded import _torch

Variable = Any  # dynamo's stand-in for a value of the traced program
Translator = Any


def call_as_one_node(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = None
    comptime(_emit_node)
    return result


def trace_apart(function: Callable[[], None], namesake: Any) -> Any:
    """A `Subgraph` of what `function` does, and the values of the graph that it reads.

    None of it is added to the graph, but the graph is guarded on the Python values that it read.
    """
    result = None
    comptime(_emit_subgraph)
    return result


def as_written(function: Callable[..., Any], args: Any) -> tuple[Callable[..., Any], Any]:
    """The operator that the user wrote, from what `__torch_function__` has been given.

    Dynamo turns `ours @ tensor` and `ours[tensor]` into the same calls as `tensor @ ours` and
    `tensor[ours]`. Only its own frame still knows which it was.
    """
    comptime(_undo_swap)
    return function, args


def _undo_swap(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    given = tx.symbolic_locals["args"].unpack_var_sequence(tx)
    for frame, _ in walk_stack(sys._getframe()):
        is_operator = frame.f_code.co_name == "_handle_insert_op_in_graph" and len(given) == 2
        if is_operator and frame.f_locals.get("tmp") is given[1]:
            method = getattr(torch.Tensor, f"__{frame.f_locals['self'].fn.__name__.strip('_')}__")
            tx.symbolic_locals["function"] = _Held(method)
            tx.symbolic_locals["args"] = variables.TupleVariable(given[::-1])
            return


class Subgraph:
    def __init__(self, module: torch.fx.GraphModule, name: str) -> None:
        self.__qualname__ = name
        self.module, self.notes = module, dict[Any, Any]()  # which last as long as the graph

    def is_read(self, at: int) -> bool:
        """Whether input `at` is more than a size of another, or an argument of the first call."""
        nodes = [*self.module.graph.nodes]
        first = next(node for node in nodes if node.op == "call_function")
        return bool(nodes[at].users.keys() - {first})

    def origin_of(self, path: str, line: int) -> tuple[str, int] | None:
        """The user's file and line that a line of the module's code was traced from."""
        if path != self.module.forward.__code__.co_filename:
            return None
        name = re.match(r"\s*(\w*)", self.module.code.split("\n")[line - 1])
        nodes = (node for node in self.module.graph.nodes if name and node.name == name[1])
        places = re.findall(
            r'File "(.+)", line (\d+)', next((n.stack_trace for n in nodes), "") or ""
        )
        libraries = torch.__path__[0], __file__.removesuffix("_dynamo.py")
        return next(((f, int(n)) for f, n in places[::-1] if not f.startswith(libraries)), None)


class _Slot:
    """The place of a tensor or a symbolic size."""


@dataclasses.dataclass(frozen=True)
class _Known:
    """The place of an argument that is handed back, or of the result at `position`."""

    is_argument: bool
    position: int


class _Parts(NamedTuple):
    cls: type
    items: dict[Any, Any]


def _parts(value: Any) -> _Parts | None:
    if isinstance(value, (tuple, list)):
        return _Parts(type(value), dict(enumerate(value)))
    if isinstance(value, dict):
        return _Parts(type(value), value)
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, _Known):
        return _Parts(
            type(value), {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        )
    return None


def _assemble(cls: Any, items: dict[Any, Any]) -> Any:
    """Dynamo traces this too."""
    if issubclass(cls, dict):
        return cls(items.items())
    if issubclass(cls, (tuple, list)):
        return cls(*items.values()) if hasattr(cls, "_fields") else cls(list(items.values()))
    instance = object.__new__(cls)
    for name, item in items.items():
        object.__setattr__(instance, name, item)
    return instance


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if parts := _parts(value):
        return _assemble(
            parts.cls, {key: _map(function, item) for key, item in parts.items.items()}
        )
    return function(value)


def _emit_node(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    given: list[Variable] = []
    with _breaking_the_graph():
        names = ("function", "args", "kwargs")
        node = _Node(*(_read(tx, tx.symbolic_locals[name], given) for name in names))
        proxies = tuple(variable.as_proxy() for variable in given)
        proxy = tx.output.create_proxy("call_function", node.as_function(), proxies, {})
        results = wrap_fx_proxy(tx, proxy).unpack_var_sequence(tx)
        tx.symbolic_locals["result"] = _write(tx, node.outline, given, results)


class _Node:
    """A call with slots in its arguments. Its first run, on fake tensors, outlines its result."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._arguments = function, (args, kwargs)
        self._kept: list[int] | None = None  # the leaves of the result that the node returns
        self.outline: Any = None

    def as_function(self) -> Callable[..., list[Any]]:
        def run(*values: Any) -> list[Any]:
            return self._run(values)

        run.__name__ = run.__qualname__ = f"unpadded_{self._function.__name__.strip('_')}"
        return run

    def _run(self, values: tuple[Any, ...]) -> list[Any]:
        rest, leaves = iter(values), list[Any]()
        args, kwargs = _map(lambda x: next(rest) if x is _Slot else x, self._arguments)
        with _in_a_node(), _breaking_the_graph(self._kept is None):
            result = self._function(*args, **kwargs)
        if self._kept is None:
            self._kept, self.outline = self._outlined(result, values)
            _torch.excuse_unreturned_sizes()
        _map(leaves.append, result)
        return [leaves[at] for at in self._kept]

    @staticmethod
    def _outlined(result: Any, values: tuple[Any, ...]) -> tuple[list[int], Any]:
        known = {id(value): _Known(True, at) for at, value in enumerate(values)}
        kept, leaves = list[int](), list[Any]()

        def outline(leaf: Any) -> Any:
            leaves.append(leaf)
            if not isinstance(leaf, (torch.Tensor, torch.SymInt, torch.SymBool)):
                return leaf
            if id(leaf) not in known:
                known[id(leaf)] = _Known(False, len(kept))
                kept.append(len(leaves) - 1)
            return known[id(leaf)]

        return kept, _map(outline, result)


def _read(tx: Translator, variable: Variable, given: list[Variable]) -> Any:
    """The value, with a slot for each part that belongs to the graph. Those go to `given`."""
    variable = variable.realize()
    if isinstance(variable, SymNodeVariable) and variable.python_type() is float:
        return variable.evaluate_expr(tx.output)
    if type(variable) in (variables.TensorVariable, SymNodeVariable):
        given.append(variable)
        return _Slot
    if isinstance(variable, _Held):
        return variable.held
    cls = variable.python_type()
    if issubclass(cls, (tuple, list)):
        items: dict[Any, Any] = dict(enumerate(variable.unpack_var_sequence(tx)))
        cls = tuple if cls is torch.Size else cls
    elif issubclass(cls, dict):
        pairs = variable.call_method(tx, "items", [], {}).unpack_var_sequence(tx)
        items = {k.as_python_constant(): v for k, v in (p.unpack_var_sequence(tx) for p in pairs)}
    elif dataclasses.is_dataclass(cls):
        items = {f.name: variable.var_getattr(tx, f.name) for f in dataclasses.fields(cls)}
    elif isinstance(variable, variables.NumpyNdarrayVariable):
        raise TypeError("A graph takes a tensor here, and no NumPy array.")
    elif getattr(cls, "never_changes", False):
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return variable.value
    else:
        return variable.as_python_constant()
    return _assemble(cls, {key: _read(tx, item, given) for key, item in items.items()})


def _write(tx: Translator, value: Any, given: list[Variable], results: list[Variable]) -> Variable:
    if isinstance(value, _Known):
        return (given if value.is_argument else results)[value.position]
    if not (parts := _parts(value)):
        return variables.VariableTracker.build(tx, value)
    items = {key: _write(tx, item, given, results) for key, item in parts.items.items()}
    # With a source, so that an instance can be rebuilt outside the graph.
    assemble, cls = (
        variables.VariableTracker.build(
            tx, x, GlobalSource(tx.output.install_global_by_id("up", x))
        )
        for x in (_assemble, parts.cls)
    )
    return assemble.call_function(tx, [cls, variables.VariableTracker.build(tx, items)], {})


class _Held(variables.VariableTracker):
    """An object that the traced program only passes on to a node."""

    _nonvar_fields = {"held", *variables.VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, held: Any, **options: Any) -> None:
        super().__init__(**options)
        self.held = held

    def python_type(self) -> type:
        return type(self.held)


def _emit_subgraph(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    # Otherwise a float would be read from a tensor, which a step may not do.
    with _breaking_the_graph(), config.patch(specialize_float=True):
        _, graph, lifted = speculate_subgraph(tx, tx.symbolic_locals["function"], [], {}, "a step")
        name = _name_of(tx.symbolic_locals["namesake"].realize())
        subgraph = Subgraph(torch.fx.GraphModule(tx.output.nn_modules, graph), name)
        inputs = [_variable_of(tx, proxy) for proxy in lifted]
    tx.symbolic_locals["result"] = variables.TupleVariable(
        [_Held(subgraph), variables.ListVariable(inputs)]
    )


def _name_of(variable: Variable) -> str:
    if isinstance(variable, variables.functions.FunctoolsPartialVariable):
        return _name_of(variable.func.realize())
    is_function = isinstance(variable, variables.functions.BaseUserFunctionVariable)
    return str(variable.get_name() if is_function else variable.python_type().__name__)


def _variable_of(tx: Translator, proxy: torch.fx.Proxy) -> Variable:
    value = proxy.node.meta["example_value"]
    if isinstance(value, torch.Tensor):
        return variables.TensorVariable(proxy, **variables.TensorVariable.specialize(value))
    return SymNodeVariable(proxy, value)


@contextmanager
def _in_a_node() -> Iterator[None]:
    token = _torch.in_node.set(True)
    try:
        yield
    finally:
        _torch.in_node.reset(token)


@contextmanager
def _breaking_the_graph(is_tracing: bool = True) -> Iterator[None]:
    """What fails here is left to plain Python, which raises the user's own errors."""
    try:
        yield
    except (exc.Unsupported, exc.RestartAnalysis):
        raise
    except Exception as error:
        if not is_tracing:
            raise
        explanation = f"{type(error).__name__}: {error}"
        exc.unimplemented(
            gb_type="unpadded cannot trace this call", context="", explanation=explanation, hints=[]
        )
