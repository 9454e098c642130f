"""The description of a product, apart from its tensors."""

from dataclasses import dataclass, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal

import torch

from qgemm.epilogues import linear
from qgemm.errors import SpecError
from qgemm.frontend import dtypes
from qgemm.frontend.epilogue import Epilogue, TracedEpilogue

Layout = Literal["row", "col"]
Varlen = Literal["m", "k", "masked"]

_PACKED = (None, "e2m1", "e2m3", "e3m2")
_SCALES = (None, "tensor", "channel", "1x128", "128x128", "mx", "nvfp4")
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
}
_NOT_BUILT = ("a_dtype", "b_dtype", "a_scale", "b_scale")


@dataclass(frozen=True, kw_only=True)
class Spec:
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
    epilogue: Epilogue | TracedEpilogue = linear
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.epilogue, Epilogue | TracedEpilogue):
            raise SpecError(
                f"epilogue is {self.epilogue!r}; it needs a function decorated with @qgemm.epilogue"
            )
        options = _options_of(self)
        try:
            _check_options(options)
        except TypeError:  # something unhashable, which the check itself names
            _check_options.__wrapped__(options)

    def require_built(self) -> None:
        for name in _NOT_BUILT:
            if (value := getattr(self, name)) is not None:
                raise SpecError(
                    f"{name}={value!r} is not supported yet: qgemm has no scale factors or narrow "
                    "formats so far; use unscaled bfloat16 or float16 operands"
                )


_OPTIONS = tuple(field.name for field in fields(Spec) if field.name != "epilogue")
_options_of = attrgetter(*_OPTIONS)


@lru_cache(maxsize=256)  # a spec is often built anew for every call
def _check_options(values: tuple[Any, ...]) -> None:
    options = dict(zip(_OPTIONS, values, strict=True))
    for name, value in options.items():
        if not isinstance(value, str | int | torch.dtype | None) or value not in _CHOICES[name]:
            choices = ", ".join(map(repr, _CHOICES[name]))
            raise SpecError(f"{name} is {value!r}; it needs to be one of {choices}")

    varlen, scales = options["varlen"], {options["a_scale"], options["b_scale"]}
    refused = {"gather": ("masked",), "scatter": ("masked", "k"), "symmetric": ("m", "masked")}
    for name, modes in refused.items():
        if options[name] and varlen in modes:
            raise SpecError(f"{name}=True cannot be combined with varlen={varlen!r}")
    if options["symmetric"] and options["scatter"]:
        raise SpecError("symmetric=True cannot be combined with scatter=True")
    blocks_along_k = options["a_scale"] not in (None, "tensor", "channel")
    if options["gather"] and varlen == "k" and (options["a_dtype"] or blocks_along_k):
        raise SpecError(
            "gather=True with varlen='k' cannot take a packed a_dtype or an a_scale in blocks along K"
        )
    if options["scale_layout"] == "blocked" and not scales & {"mx", "nvfp4"}:
        raise SpecError("scale_layout='blocked' needs an a_scale or b_scale of 'mx' or 'nvfp4'")
