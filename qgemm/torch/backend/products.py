"""Reads ATen's matrix products as qgemm's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn.functional import ScalingType, SwizzleType

from qgemm.torch.backend.elementwise import RESULT_DTYPES
from qgemm.torch.backend.nodes import Unfusable, argument, op_of, shape_of, value_of
from qgemm.torch.functional import kind_from_shape


class Operand(NamedTuple):
    """A node, with the view of it that qgemm takes."""

    node: Node
    transposed: bool = False
    unsqueezed: int | None = None


@dataclass
class Product:
    """`alpha * a @ b + beta * bias`."""

    node: Node
    tensors: dict[str, Operand]
    options: dict[str, Any] = field(default_factory=dict)  # of its spec
    bias: Node | None = None
    alpha: float = 1
    beta: float = 1

    @property
    def has_ragged_rows(self) -> bool:
        return self.options.get("varlen") == "m"


def _operands(node: Node, first: int = 0) -> dict[str, Operand]:
    a, b = (argument(node, first + i, "") for i in range(2))
    return {"a": Operand(a), "b": Operand(b)}


def _plain(node: Node) -> Product:
    return Product(node, _operands(node))


def _biased(node: Node) -> Product:
    alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
    if not (isinstance(alpha, int | float) and isinstance(beta, int | float)):
        raise Unfusable("its alpha or beta is not a constant")
    bias = argument(node, 0, "self") if beta else None  # a beta of 0 hides NaN
    return Product(node, _operands(node, 1), {}, bias, alpha, beta)


def _with_groups(product: Product, offs: Node | None, bias: Node | None) -> Product:
    ranks = tuple(value_of(product.tensors[name].node).dim() for name in "ab")
    if ranks == (3, 2) or bias is not None:
        raise Unfusable("it has a ragged N" if bias is None else "it is grouped, with a bias")
    if offs is not None:
        product.tensors["offs"] = Operand(offs)
        product.options["varlen"] = "m" if ranks == (2, 3) else "k"
    return product


def _grouped(node: Node) -> Product:
    return _with_groups(_plain(node), argument(node, 2, "offs"), argument(node, 3, "bias"))


def _scaled(node: Node) -> Product:
    if argument(node, 5, "scale_result") is not None:
        raise Unfusable("it has a scale_result")
    product = Product(node, _operands(node), bias=argument(node, 4, "bias"))
    for axis, name in enumerate(("a_scale", "b_scale")):
        scale = argument(node, 2 + axis, "")
        product.tensors[name] = Operand(scale)
        product.options[name] = kind_from_shape(value_of(scale), value_of(node).shape[axis], axis)
        if value_of(scale).element_size() == 1:
            product.options["scale_layout"] = "blocked"
    return product


_RECIPES = {
    ScalingType.TensorWise: "tensor",
    ScalingType.RowWise: "channel",
    ScalingType.BlockWise1x128: "1x128",
    ScalingType.BlockWise128x128: "128x128",
    ScalingType.BlockWise1x32: "mx",
    ScalingType.BlockWise1x16: "nvfp4",
}


def _with_recipes(node: Node) -> Product:
    """Scales of 128x128 that torch has padded along K fail the product's checks, and stay out."""
    product = Product(node, _operands(node), bias=argument(node, 8, "bias"))
    if list(argument(node, 10, "contraction_dim", [])) not in ([], [1, 0], [-1, -2]):
        raise Unfusable("it contracts other dimensions than a's last and b's first")
    for name, first in (("a", 2), ("b", 5)):
        (scale, *whole), recipes, swizzles = (argument(node, first + i, "") for i in range(3))
        kind = _RECIPES[ScalingType(recipes[0])]
        if value_of(scale).element_size() == 1:
            if SwizzleType.SWIZZLE_32_4_4.value not in swizzles[:1]:
                raise Unfusable("its MX or NVFP4 scales are not swizzled")
            product.options["scale_layout"] = "blocked"
        transposed = (name, kind) in (("a", "128x128"), ("b", "1x128"))
        product.tensors[f"{name}_scale"] = Operand(scale, transposed)
        product.tensors |= {f"{name}_global_scale": Operand(x) for x in whole}
        product.options[f"{name}_scale"] = kind
    return product


def _scaled_grouped(node: Node) -> Product:
    product = _with_groups(_plain(node), argument(node, 4, "offs"), argument(node, 5, "bias"))
    a_scale, b_scale = (argument(node, i, "") for i in (2, 3))
    if product.options.get("varlen") == "k" or value_of(a_scale).dtype != torch.float32:
        raise Unfusable("it is grouped, with other scales than one for each row and column")
    if argument(node, 6, "scale_result") is not None:
        raise Unfusable("it has a scale_result")
    product.tensors["a_scale"] = Operand(a_scale, unsqueezed=-1)
    product.tensors["b_scale"] = Operand(b_scale, unsqueezed=-2)
    product.options |= {"a_scale": "channel", "b_scale": "channel"}
    return product


_READERS: dict[str, Callable[[Node], Product]] = {
    "aten.mm": _plain,
    "aten.bmm": _plain,
    "aten._int_mm": _plain,
    "aten.addmm": _biased,
    "aten.baddbmm": _biased,
    "aten._grouped_mm": _grouped,
    "aten._scaled_mm": _scaled,
    "aten._scaled_mm_v2": _with_recipes,
    "aten._scaled_grouped_mm": _scaled_grouped,
}


def is_product(node: Node) -> bool:
    return op_of(node) in _READERS


def read_product(node: Node) -> Product:
    product = _READERS[op_of(node)](node)
    result, a = value_of(node), product.tensors["a"].node
    if result.device.type not in ("cuda", "cpu"):
        raise Unfusable(f"it is on {result.device.type}")
    if result.dtype not in RESULT_DTYPES and op_of(node) != "aten._int_mm":
        raise Unfusable(f"its result has dtype {result.dtype}")
    if 0 in (*shape_of(node), *shape_of(a)):
        raise Unfusable("it is empty")
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if result.is_cuda and value_of(a).dtype == torch.float32 and not allows_tf32:
        raise Unfusable(
            "qgemm multiplies fp32 as TF32, which needs torch.set_float32_matmul_precision('high')"
        )
    return product
