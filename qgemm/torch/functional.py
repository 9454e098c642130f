"""Muon's iteration, and stand-ins for torch's grouped and scaled products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from qgemm.epilogues import linear
from qgemm.errors import SpecError
from qgemm.frontend.formats.scale_kinds import scale_kind
from qgemm.frontend.sizes import known
from qgemm.frontend.spec import Spec
from qgemm.torch.products import product
from qgemm.values import ceil_div

_SYMMETRIC, _GENERAL = Spec(symmetric=True), Spec()
_MUON = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients
_RECIPES = {
    "TensorWise": "tensor",
    "RowWise": "channel",
    "BlockWise1x128": "1x128",
    "BlockWise128x128": "128x128",
    "BlockWise1x32": "mx",
    "BlockWise1x16": "nvfp4",
}


def _spec(**fields: Any) -> Spec:
    return Spec(epilogue=linear, **fields)  # Dynamo cannot always follow a default to an object


def newton_schulz(
    x: Tensor, steps: int = 5, coefficients: tuple[float, float, float] = _MUON, eps: float = 1e-7
) -> Tensor:
    """Pushes the singular values of a matrix, or of each in a batch, towards one.

    It works in bf16, unless x is float64, and returns x's dtype. Of the three products of a step,
    two are symmetric, at half the work.
    """
    if x.dim() < 2 or not x.is_floating_point():
        raise SpecError(
            f"x has shape {tuple(x.shape)} and dtype {x.dtype}; it needs float matrices"
        )
    if steps < 0:
        raise SpecError(f"steps is {steps}; it needs to be 0 or more")
    first, cubic, quintic = coefficients
    dtype, exact = x.dtype, torch.promote_types(x.dtype, torch.float32)
    norm = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True, dtype=exact)
    norm = norm.clamp(min=eps).to(dtype if dtype == torch.bfloat16 else exact)  # bf16 stays bf16
    x = (x / norm).to(exact if exact == torch.float64 else torch.bfloat16)
    tall = not known(x.shape[-2] <= x.shape[-1])  # either way gives the same iteration
    for _ in range(steps):
        wide = x.mT if tall else x
        gram = product(_SYMMETRIC, {"a": wide, "b": wide.mT})
        update = product(
            _SYMMETRIC, {"a": gram, "b": gram.mT, "alpha": quintic, "c": gram, "beta": cubic}
        )
        a, b = (x, update.mT) if tall else (update, x)
        x = product(_GENERAL, {"a": a, "b": b, "c": x, "beta": first})
    return x.to(dtype)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.grouped_mm`, for any strides and offsets. `bias` goes by column."""
    ranks = mat_a.dim(), mat_b.dim()
    if ranks not in ((2, 2), (2, 3), (3, 2), (3, 3)):
        raise SpecError(f"mat_a and mat_b have {ranks} dimensions; each needs 2 or 3")
    if (offs is None) != (ranks == (3, 3)):
        raise SpecError("offs is needed exactly when mat_a or mat_b has two dimensions")
    if ranks == (3, 2):  # a ragged N is the transpose of a ragged M
        transposed = {"a": mat_b.mT, "b": mat_a.mT, "offs": offs}
        result = product(_spec(varlen="m", out_dtype=out_dtype), transposed).mT
        return result if bias is None else (result + bias).to(result.dtype)
    varlen: Any = None if offs is None else "m" if ranks == (2, 3) else "k"
    tensors = {"a": mat_a, "b": mat_b, "offs": offs, "bias": bias}
    return product(_spec(varlen=varlen, out_dtype=out_dtype), tensors)


def scaled_mm(mat_a: Tensor, mat_b: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """Takes the arguments of `torch.nn.functional.scaled_mm`, or those of `torch._scaled_mm`."""
    positional = len(arguments) > 1 and not isinstance(arguments[1], Tensor)
    recipes = positional or "scale_recipe_b" in keywords
    return (_with_recipes if recipes else _with_shapes)(mat_a, mat_b, *arguments, **keywords)


def _with_recipes(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: ScalingType | list[ScalingType],
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: ScalingType | list[ScalingType],
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if tuple(contraction_dim) not in ((), (1, 0), (-1, -2)):
        raise SpecError(f"contraction_dim is {contraction_dim}; it needs to be (1, 0)")
    tensors: dict[str, Any] = {"a": mat_a, "b": mat_b, "bias": bias}
    fields: dict[str, Any] = {}
    k_blocks = ceil_div(mat_a.shape[-1], 128)
    for name, scales, recipes in (("a", scale_a, scale_recipe_a), ("b", scale_b, scale_recipe_b)):
        (scale, *whole), recipe = _listed(scales), _listed(recipes)[0]
        kind = _RECIPES.get(getattr(recipe, "name", ""))
        if kind is None:
            raise SpecError(f"scale_recipe_{name} is {recipe!r}; it needs to be a ScalingType")
        if scale_kind(kind).height > 1:  # torch pads these along K, and lays a's out as b's
            scale = scale[:k_blocks].mT if name == "a" else scale[:k_blocks]
        elif name == "b" and scale_kind(kind).along_k and not scale_kind(kind).micro:
            scale = scale.mT
        fields[f"{name}_scale"], tensors[f"{name}_scale"] = kind, scale
        tensors[f"{name}_global_scale"] = whole[0] if whole else None
    tiled, b_tiled = (_listed(x)[0] == SwizzleType.SWIZZLE_32_4_4 for x in (swizzle_a, swizzle_b))
    if tiled != b_tiled:
        raise SpecError("swizzle_a and swizzle_b differ; they need to be the same")
    if not tiled and scale_kind(fields["b_scale"]).micro:
        tensors["b_scale"] = tensors["b_scale"].reshape(mat_b.shape[-1], -1).mT
    layout = "blocked" if tiled else "plain"
    return _scaled(fields | {"scale_layout": layout}, tensors, output_dtype or mat_a.dtype)


def _with_shapes(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_result is not None:
        raise SpecError("scale_result is not supported; fold it into scale_a")
    fields = {
        "a_scale": kind_from_shape(scale_a, mat_a.shape[0], 0),
        "b_scale": kind_from_shape(scale_b, mat_b.shape[-1], 1),
    }
    fields["scale_layout"] = "blocked" if scale_kind(fields["a_scale"]).micro else "plain"
    tensors = {"a": mat_a, "b": mat_b, "a_scale": scale_a, "b_scale": scale_b, "bias": bias}
    return _scaled(fields, tensors, out_dtype or mat_a.dtype)


def kind_from_shape(scale: Tensor, lines: int, axis: int) -> str:
    if scale.element_size() == 1:
        return "nvfp4" if scale.dtype == torch.float8_e4m3fn else "mx"
    if known(scale.numel() == 1):
        return "tensor"
    if scale.dim() == 2 and not known(scale.shape[axis] == lines):
        return "128x128"
    return "1x128" if scale.dim() == 2 and not known(scale.shape[1 - axis] <= 1) else "channel"


def _scaled(fields: dict[str, Any], tensors: dict[str, Any], dtype: torch.dtype) -> Tensor:
    if dtype.itemsize > 1:
        return product(_spec(out_dtype=dtype, **fields), tensors)
    if dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise SpecError(f"the output's dtype is {dtype}; it needs to be FP8 or wider")
    largest = torch.finfo(dtype).max
    wide = product(_spec(out_dtype=torch.float32, **fields), tensors)
    return wide.clamp(-largest, largest).to(dtype)


def _listed(value: Any) -> list[Any]:
    return list(value) or [None] if isinstance(value, list | tuple) else [value]
