"""The second product, `a2 @ b2`, which adds a term of low rank to the accumulator."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.operands import Operand, sums_integers
from qgemm.frontend.shapes import Shapes, broadcasts_to
from qgemm.frontend.sizes import holds
from qgemm.frontend.spec import Spec, functions_of

SECOND_KEYS = ("a2", "b2")


def second_keys(spec: Spec, tensors: Mapping[str, Any]) -> tuple[str, ...]:
    """Both keys, if the call has a second product. A function's own a2 or b2 is its argument."""
    given = [name for name in SECOND_KEYS if tensors.get(name) is not None]
    if not given:
        return ()
    owners = {name: x for x in functions_of(spec) for name in SECOND_KEYS if name in x.keys}
    if owners and (stray := [name for name in given if name not in owners]):
        name, function = owners.popitem()
        raise SpecError(
            f"{stray[0]} cannot make a second product, since {function.name} has a parameter "
            f"named {name}; rename that"
        )
    return () if owners else SECOND_KEYS


def check_second_product(
    given: Mapping[str, Any], operands: tuple[Operand, Operand], shapes: Shapes
) -> None:
    for name in SECOND_KEYS:
        if name not in given:
            raise SpecError(f"{name} is missing: a second product needs both a2 and b2")
        if not isinstance(given[name], Tensor):
            raise SpecError(f"{name} is a {type(given[name]).__name__}; it needs to be a tensor")
    if sums_integers(operands):
        raise SpecError(
            "a2 and b2 cannot be combined with int8 operands without scales, whose sums are exact "
            "integers"
        )
    a2, b2 = given["a2"], given["b2"]
    _check_dtypes(a2.dtype, b2.dtype, given["a"].dtype)
    _check_shape("a2", a2, (shapes.m, "r"), shapes.batch)
    _check_shape("b2", b2, (a2.shape[-1], shapes.n), shapes.groups)


def _check_dtypes(a2: torch.dtype, b2: torch.dtype, a: torch.dtype) -> None:
    as_wide_as_a = a2 == a and a in (torch.float32, torch.float64)
    if a2 != b2 or not (a2 in (torch.bfloat16, torch.float16) or as_wide_as_a):
        raise SpecError(
            f"a2 has dtype {a2} and b2 has {b2}; they need the same 16-bit dtype, bfloat16 or "
            "float16, or else that of a wider a"
        )


def _check_shape(name: str, x: Tensor, tail: tuple[Any, Any], leading: tuple[int, ...]) -> None:
    pairs = zip(x.shape[-2:], tail, strict=False)
    fits = x.dim() >= 2 and all(isinstance(size, str) or holds(has == size) for has, size in pairs)
    if not (fits and broadcasts_to(tuple(x.shape[:-2]), leading)):
        batches = [(), leading] if leading else [()]
        needs = (", ".join(map(str, (*batch, *tail))) for batch in batches)
        raise SpecError(f"{name} has shape {tuple(x.shape)}; it needs ({') or ('.join(needs)})")
