"""The description of a product, apart from its tensors."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

import torch

from qgemm.epilogues import linear
from qgemm.errors import SpecError
from qgemm.frontend.epilogue import Epilogue, TracedEpilogue
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.elements import ELEMENTS
from qgemm.frontend.formats.scale_kinds import SCALE_KINDS, kinds_that, scale_kind
from qgemm.frontend.prologue import Prologue
from qgemm.values import BoundedCache

Layout = Literal["row", "col"]
Varlen = Literal["m", "k", "masked"]

_PACKED = (None, *(name for name, element in ELEMENTS.items() if element.packed))
_SCALES = (None, *SCALE_KINDS)
PROLOGUES = ("a_prologue", "b_prologue")
_FLAG = (False, True)
_CHOICES: dict[str, tuple[Any, ...]] = {
    "a_layout": (None, "row", "col"),
    "b_layout": (None, "row", "col"),
    "out_layout": ("row", "col"),
    "a_dtype": _PACKED,
    "b_dtype": _PACKED,
    "out_dtype": (None, *map(dtypes.from_name, dtypes.BYTES)),
    "varlen": (None, "m", "k", "masked"),
    "gather": _FLAG,
    "scatter": _FLAG,
    "a_scale": _SCALES,
    "b_scale": _SCALES,
    "scale_layout": ("plain", "blocked"),
    "symmetric": _FLAG,
    "batch_invariant": _FLAG,
    "constant_b": _FLAG,
}


class _Interned(type):
    """Users often build a spec at every call, so equal arguments give one cached object."""

    def __call__(cls, *arguments: Any, **fields: Any) -> Any:
        try:
            return _build(cls, *arguments, **fields)
        except TypeError:  # something is unhashable; the spec's own checks will name it
            return _build.__wrapped__(cls, *arguments, **fields)


_build = lru_cache(maxsize=1024, typed=True)(type.__call__)


@dataclass(frozen=True, kw_only=True)
class Spec(metaclass=_Interned):
    """What to compute. docs/specs.md gives each field's meaning."""

    a_layout: Layout | None = None
    b_layout: Layout | None = None
    out_layout: Layout = "row"
    a_dtype: str | None = None
    b_dtype: str | None = None
    out_dtype: torch.dtype | None = None
    varlen: Varlen | None = None
    gather: bool = False
    scatter: bool = False
    a_scale: str | None = None
    b_scale: str | None = None
    scale_layout: str = "plain"
    symmetric: bool = False
    # A factory, since Dynamo cannot trace a default that is itself callable.
    epilogue: Epilogue | TracedEpilogue = field(default_factory=lambda: linear)
    batch_invariant: bool = False
    constant_b: bool = False
    a_prologue: Prologue | TracedEpilogue | None = None
    b_prologue: Prologue | TracedEpilogue | None = None

    def __post_init__(self) -> None:
        is_prologue = isinstance(self.epilogue, Prologue)
        if is_prologue or not isinstance(self.epilogue, Epilogue | TracedEpilogue):
            raise SpecError(
                f"epilogue is {self.epilogue!r}; it needs a function decorated with @qgemm.epilogue"
            )
        for name in PROLOGUES:
            function = getattr(self, name)
            if not (function is None or isinstance(function, Prologue | TracedEpilogue)):
                raise SpecError(
                    f"{name} is {function!r}; it needs a function decorated with @qgemm.prologue"
                )
        _check_options(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fields that an older pickle lacks get their defaults."""
        defaults = vars(Spec())
        if unknown := state.keys() - defaults.keys():
            raise SpecError(f"the pickled spec has {min(unknown)}, which needs a later qgemm")
        vars(self).update(defaults | state)


def functions_of(spec: Spec) -> tuple[Epilogue | TracedEpilogue, ...]:
    """The epilogue, and any prologues."""
    if spec.a_prologue is None and spec.b_prologue is None:
        return (spec.epilogue,)
    return tuple([x for x in (spec.epilogue, spec.a_prologue, spec.b_prologue) if x is not None])


_variants: BoundedCache[tuple[Spec, Spec, dict[str, Any]]] = BoundedCache()


def variant(spec: Spec, **changes: Any) -> Spec:
    """`dataclasses.replace`, remembered by identity: hashing a traced epilogue is slow."""
    key = (id(spec), *changes, *map(id, changes.values()))
    return (_variants.get(key) or _variants.keep(key, (replace(spec, **changes), spec, changes)))[0]


def waiting_for_b(spec: Spec) -> Spec:
    """For a `b` that qgemm itself has just written. A malformed spec is left to the checks."""
    return variant(spec, constant_b=False) if isinstance(spec, Spec) and spec.constant_b else spec


def _check_options(options: dict[str, Any]) -> None:
    for name, choices in _CHOICES.items():
        value = options[name]
        if not isinstance(value, str | int | torch.dtype | None) or value not in choices:
            listed = ", ".join(map(repr, choices))
            raise SpecError(f"{name} is {value!r}; it needs to be one of {listed}")

    varlen = options["varlen"]
    refused = {"gather": ("masked",), "scatter": ("masked", "k"), "symmetric": ("m", "masked")}
    for name, modes in refused.items():
        if options[name] and varlen in modes:
            raise SpecError(f"{name}=True cannot be combined with varlen={varlen!r}")
    if options["symmetric"] and options["scatter"]:
        raise SpecError("symmetric=True cannot be combined with scatter=True")
    a_scale, b_scale = scale_kind(options["a_scale"]), scale_kind(options["b_scale"])
    if options["gather"] and varlen == "k" and (options["a_dtype"] or a_scale.block):
        raise SpecError(
            "gather=True with varlen='k' takes no packed a_dtype, nor an a_scale in blocks along K"
        )
    if options["gather"] and varlen == "k" and options["a_prologue"]:
        raise SpecError("a_prologue cannot be combined with gather=True and varlen='k'")
    if options["scale_layout"] == "blocked" and not (a_scale.micro or b_scale.micro):
        kinds = kinds_that("micro")
        raise SpecError(f"scale_layout='blocked' needs an a_scale or b_scale of {kinds}")
