"""An epilogue: a user's function, its parameters, and the programs traced from it."""

import functools
import inspect
import itertools
import numbers
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch

import qgemm.language as ql
from qgemm.errors import SpecError
from qgemm.frontend.constants import can_change, constant_key, constant_text, is_constant
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.dtypes import Kind
from qgemm.frontend.ir.blocks import Blocks
from qgemm.frontend.ir.program import Columns, Output, Program
from qgemm.frontend.ir.suggestions import nearest
from qgemm.frontend.ir.trace import Requirement, Trace, active_trace, user_place
from qgemm.frontend.ir.value import Finished, Table, Value, lift
from qgemm.frontend.ir.widths import Width
from qgemm.frontend.likeness import Likeness
from qgemm.values import is_python_zero, python_number

# qgemm's own mark on FP8 operands whose ragged groups lie apart along K, as a copy would put them.
SPREAD = "ql.spread"
PRODUCT_KEYS = (
    "a", "b", "out", "batch_order", "cu_seqlens", "offs", "counts", "expected_rows", "a_index",
    "out_index", "a_scale", "b_scale", "a_global_scale", "b_global_scale", SPREAD,
)  # fmt: skip

_ROLES = {
    "Scalar": "scalar",
    "PerRow": "per_row",
    "PerColumn": "per_column",
    "Tile": "tile",
    "Table": "table",
    "Blocks": "blocks",
    "constexpr": "constexpr",
}
# Matching the annotation's text serves classes, `X | None` and postponed annotations alike.
_ANNOTATION = re.compile(rf"\b({'|'.join(_ROLES)})\b")
_BLOCK_SIZES = re.compile(r"Blocks\((?:rows=)?(\d+), (?:columns=)?(\d+)\)")
_REQUIRED = inspect.Parameter.empty
_serials = itertools.count()
_by_handle: "WeakValueDictionary[str, Epilogue]" = WeakValueDictionary()
_built_in: dict[str, "Epilogue"] = {}


class Parameter(NamedTuple):
    role: str
    default: Any


@dataclass(frozen=True)
class TracedEpilogue:
    """An epilogue fixed to one program. A plan keeps this in place of the user's function."""

    name: str
    program: Program
    defaults: tuple[tuple[str, bool | int | float], ...]  # of the scalars that have one
    fixed: tuple[tuple[str, str], ...]  # arguments that the program bakes in, as text
    unread: tuple[str, ...]
    gates: ClassVar[tuple[str, ...]] = ()
    changing_defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.program.arguments, *dict(self.fixed), *self.unread)

    @property
    def constexprs(self) -> dict[str, str]:
        return dict(self.fixed)

    def bare(self) -> "TracedEpilogue":
        return TracedEpilogue(self.name, self.program, (), (), ())

    def requirements(self, traced: "TracedEpilogue", given: Mapping[str, Any]) -> list[Requirement]:
        """A plan does not store the checks of shapes, so a built-in is traced again for them."""
        original = _built_in.get(self.name)
        if original and self.fixed:
            with suppress(SpecError):  # a user's epilogue may have a built-in's name
                again = original.trace(given, frozenset(given), self.program.nodes[0].kind)
                if again.program == self.program:
                    return original.requirements(again, given)
        return []

    def trace(self, given: Mapping[str, Any], keep: frozenset[str], acc: Kind) -> "TracedEpilogue":
        """Checks that `given` is what this program was traced for."""
        if acc != self.program.nodes[0].kind:
            raise SpecError(f"{self.name} is given {acc}s, but the plan was made for other dtypes")
        for name, text in self.fixed:
            if name not in given or not is_constant(name, given[name], text):
                raise SpecError(
                    f"{name} is {given.get(name)!r}, but the plan was made for {name} = {text}; "
                    "pass that value, in the state that it had then, or make a new plan"
                )
        for name, node in self.program.arguments.items():
            if name not in given and name not in dict(self.defaults):
                raise SpecError(f"{name} is missing: the plan's {self.name} reads it")
            kind = _kind_of(name, node.op, given[name]) if name in given else node.kind
            if kind != node.kind and (node.op, node.kind) != ("scalar", "float"):
                raise SpecError(f"{name} holds {kind}s, but the plan was made for {node.kind}s")
        return self


class Epilogue:
    """What `@qgemm.epilogue` makes of a function. Printing it shows its IR."""

    noun, subject, first = "epilogue", "the accumulator", "acc"  # for messages

    def __init__(
        self, function: Callable[..., Any], gates: Mapping[str, str] | None = None
    ) -> None:
        """`gates` maps a scalar to the tensor that is left unread when it is a Python zero."""
        if not callable(function):
            raise SpecError(f"the {self.noun} must be a function, got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.parameters = _read_parameters(function, f"the {self.noun} {self.name}", self.subject)
        self._blocks = {
            name: _read_blocks(function, name)
            for name, (role, _) in self.parameters.items()
            if role == "blocks"
        }
        self.constexprs = {n for n, p in self.parameters.items() if p.role == "constexpr"}
        self.gates = dict(gates or {})
        self.changing_defaults = tuple(
            (name, default)
            for name, (role, default) in self.parameters.items()
            if role == "constexpr" and default is not _REQUIRED and can_change(default)
        )
        self._traced: dict[tuple[Any, ...], TracedEpilogue] = {}
        self._requirements: dict[int, list[Requirement]] = {}  # by the id of a traced epilogue
        self.handle = f"{self.name}-{next(_serials)}"  # a constant that torch.compile can guard on
        _by_handle[self.handle] = self
        if self.__module__ == "qgemm.epilogues":
            _built_in.setdefault(self.name, self)
        self.likeness = Likeness(self)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(self.parameters)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Lets one epilogue call another."""
        return self.function(*arguments, **keywords)

    def trace(self, given: Mapping[str, Any], keep: frozenset[str], acc: Kind) -> TracedEpilogue:
        """The program for these arguments. The tensors in `keep` are read whatever their gate."""
        closed = {
            gate: tensor
            for gate, tensor in self.gates.items()
            if tensor in given and tensor not in keep and is_python_zero(given.get(gate))
        }
        kinds: dict[str, Kind] = {}
        constants: dict[str, Any] = {}
        for name, (role, default) in self.parameters.items():
            value = None if name in closed or name in closed.values() else given.get(name, default)
            if value is _REQUIRED:
                raise SpecError(f"{name} is missing: the {self.noun} {self.name} needs it")
            if role == "scalar" and isinstance(value, torch.Tensor) and name not in given:
                raise SpecError(f"{name} has a tensor for its default; pass it with the call")
            if role == "constexpr" or value is None:
                constants[name] = value
            else:
                kinds[name] = _kind_of(name, role, value)
        named = [n for n in self.parameters if n in given and (n in self.constexprs or n in closed)]
        values = [(name, constant_key(name, value)) for name, value in constants.items()]
        key = (acc, *kinds.items(), *named, *values)
        traced = self._traced.get(key)
        if traced is None:
            trace = Trace(acc)
            program = self._run(trace, kinds, constants)
            defaults = tuple(
                (name, default)
                for name, (role, default) in self.parameters.items()
                if role == "scalar" and isinstance(default, int | float)
            )
            # Only now, since tracing may have filled a constexpr's cached property.
            fixed = tuple((n, "0" if n in closed else constant_text(n, given[n])) for n in named)
            unread = (*(name for name in kinds if name not in program.arguments), *closed.values())
            traced = TracedEpilogue(self.name, program, defaults, fixed, unread)
            self._requirements[id(traced)] = trace.requirements
            traced = self._traced.setdefault(key, traced)
        return traced

    def requirements(self, traced: TracedEpilogue, given: Mapping[str, Any]) -> list[Requirement]:
        """The checks of shapes that built-ins, such as `rotary`, added to this trace."""
        return self._requirements[id(traced)]

    def _run(
        self, trace: Trace, kinds: Mapping[str, Kind], constants: Mapping[str, Any]
    ) -> Program:
        token = active_trace.set(trace)
        try:
            traced = {name: self._argument(trace, name, kind) for name, kind in kinds.items()}
            returned = self.function(Value(trace, 0), **traced, **constants)
            several = isinstance(returned, tuple | list)
            outputs = [self._output(trace, value) for value in _flatten(returned)]
            if not outputs:
                raise SpecError(f"the {self.noun} {self.name} returns nothing; return a value")
            return trace.finish(outputs, several)
        except SpecError:
            raise
        except Exception as error:
            place = user_place(reversed(list(traceback.walk_tb(error.__traceback__))))
            raise SpecError(
                f"{place}: {type(error).__name__}: {error}; the {self.noun} computes with "
                f"Python's operators and the functions of qgemm.language{_in_place_of(error)}"
            ) from error
        finally:
            active_trace.reset(token)

    def _argument(self, trace: Trace, name: str, kind: Kind) -> Value | Table:
        role = self.parameters[name].role
        if role == "table":
            return Table(name, kind)
        if role == "blocks":
            return self._blocks[name].read(trace, name, kind)
        width = Width() if role in ("per_column", "tile") else None
        return Value(trace, trace.add(role, (), kind, name, width))

    def _output(self, trace: Trace, returned: object) -> Output:
        if isinstance(returned, Finished):
            lift(returned.value)  # it must be of this trace
            return returned.output
        if not isinstance(returned, Value):
            raise SpecError(
                f"the {self.noun} {self.name} returns {returned!r}; it must return traced values"
            )
        node = trace.nodes[lift(returned).node]
        stored_by_cast = node.op == "cast" and node.detail == returned.stored_as
        source = node.inputs[0] if stored_by_cast else returned.node
        return Output(source, Columns(), returned.stored_as)

    def constant_state(self) -> Any:
        """Passed as a constexpr, it is known by its function, and not by its cache of traces."""
        return self.function

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if its module holds it under that name, and otherwise as its function."""
        name = getattr(self, "__qualname__", self.name)
        with suppress(LookupError, AttributeError):
            if functools.reduce(getattr, name.split("."), sys.modules[self.__module__]) is self:
                return name
        kind = () if type(self) is Epilogue else (type(self),)
        return unpickle_epilogue, (self.function, self.handle, *kind)

    def __copy__(self) -> "Epilogue":
        return self

    def __deepcopy__(self, memo: Any) -> "Epilogue":
        return self

    def __repr__(self) -> str:
        return f"<{self.noun} {self.name}>"

    def __str__(self) -> str:
        head = f"{self.noun} {self.name}({', '.join((self.first, *self.parameters))})"
        constants = {name: self.parameters[name].default for name in self.constexprs}
        if unknown := sorted(name for name, value in constants.items() if value is _REQUIRED):
            if not self._traced:
                return f"{head}: its IR depends on {', '.join(unknown)}; plan a product to see it"
            program = next(reversed(self._traced.values())).program
        else:
            program = self._sample(constants)
        return "\n  ".join((f"{head}:", *str(program).splitlines()))

    def _sample(self, constants: Mapping[str, Any]) -> Program:
        """The program with every argument present: as floats, or else as integers."""
        names = [name for name in self.parameters if name not in constants]
        try:
            return self._run(Trace("float"), dict.fromkeys(names, "float"), constants)
        except SpecError:
            indices = ("scalar", "per_row", "per_column")
            kinds: dict[str, Kind] = {
                name: "int" if self.parameters[name].role in indices else "float" for name in names
            }
            try:
                return self._run(Trace("float"), kinds, constants)
            except SpecError:
                return self._run(Trace("int"), dict.fromkeys(names, "float"), constants)


def epilogue(function: Callable[..., Any]) -> Epilogue:
    """Marks a function of the accumulator, written in `qgemm.language`, as an epilogue."""
    return function if type(function) is Epilogue else Epilogue(function)


def epilogue_named(handle: str) -> Epilogue:
    return _by_handle[handle]


def unpickle_epilogue(
    function: Callable[..., Any], handle: str, kind: type[Epilogue] = Epilogue
) -> Epilogue:
    """The original, in the process that pickled it. Pickles name this function: keep it here."""
    found = _by_handle.get(handle)
    return found if found and found.function is function else kind(function)


def _read_parameters(
    function: Callable[..., Any], owner: str, subject: str
) -> dict[str, Parameter]:
    declared = list(inspect.signature(function).parameters.values())
    if not declared or declared[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise SpecError(f"{owner} must take {subject} as its first parameter")
    parameters = {}
    for parameter in declared[1:]:
        name, role = parameter.name, _ANNOTATION.search(str(parameter.annotation))
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise SpecError(f"{name} of {owner} must be a plain named parameter")
        if name in (*PRODUCT_KEYS, "plan"):
            raise SpecError(f"{name} of {owner} is a name that matmul uses; rename it")
        if role is None:
            choices = ", ".join(f"ql.{annotation}" for annotation in _ROLES)
            raise SpecError(f"{name} of {owner} needs an annotation: one of {choices}")
        default = python_number(parameter.default)
        if role[1] == "Scalar" and isinstance(default, numbers.Real):
            default = default if isinstance(default, int) else float(default)
        parameters[name] = Parameter(_ROLES[role[1]], default)
        has_default = default is not None and default is not _REQUIRED
        if has_default and role[1] not in ("Scalar", "constexpr"):
            raise SpecError(f"{name} of {owner} is a tensor; its default must be None")
    return parameters


def _kind_of(name: str, role: str, value: object) -> Kind:
    if isinstance(value, torch.Tensor):
        dtype = dtypes.name_of(value.dtype)
        if dtype not in dtypes.BYTES:
            raise SpecError(f"{name} has dtype {dtype}; it needs one of {', '.join(dtypes.BYTES)}")
        return dtypes.kind_of(dtype)
    if role != "scalar":
        raise SpecError(f"{name} is a {type(value).__name__}; it needs to be a tensor")
    value = python_number(value)
    if not isinstance(value, numbers.Real):
        raise SpecError(
            f"{name} is a {type(value).__name__}; it needs to be a number or a one-element tensor"
        )
    if isinstance(value, bool):
        return "bool"
    return "int" if isinstance(value, numbers.Integral) else "float"


def _read_blocks(function: Callable[..., Any], name: str) -> Blocks:
    annotation = str(inspect.signature(function).parameters[name].annotation)
    sizes = _BLOCK_SIZES.search(annotation)
    if sizes is None:  # a postponed annotation may name its sizes
        with suppress(NameError):
            evaluated = inspect.signature(function, eval_str=True).parameters[name].annotation
            sizes = _BLOCK_SIZES.search(str(evaluated))
    if sizes is None:
        raise SpecError(
            f"{name} is annotated {annotation}; it needs ql.Blocks(rows, columns), with sizes that "
            "are numbers or, if annotations are postponed, globals"
        )
    return Blocks(*map(int, sizes.groups()))


def _in_place_of(error: Exception) -> str:
    """Advice for a tensor's method, such as `acc.relu()` or `acc.float()`."""
    if not (isinstance(error, AttributeError) and isinstance(error.obj, Value) and error.name):
        return ""
    if isinstance(dtype := getattr(torch, error.name, None), torch.dtype):
        return f"; the nearest is x.to({dtype})"
    return f"; the nearest is {nearest(error.name, ql.__all__)}"


def _flatten(returned: object) -> list[object]:
    if isinstance(returned, tuple | list):
        return [leaf for item in returned for leaf in _flatten(item)]
    return [returned]
