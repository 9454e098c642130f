"""A call's tensors as they would be at other sizes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any

from torch import Tensor

from qgemm.frontend.call import Call, check_call
from qgemm.frontend.epilogue import PRODUCT_KEYS
from qgemm.frontend.ir.blocks import blocks_of
from qgemm.frontend.ir.program import output_name
from qgemm.frontend.storage import ALIGNMENT, meta_view
from qgemm.values import ceil_div, round_up

# The sizes that a tensor's last dimensions follow.
_DOMAIN_AXES = {"out": "mn", "a": "mk", "b": "kn"}
_ARGUMENT_AXES = {"tile": (0, 1), "blocks": (0, 1), "per_row": (0,), "per_column": (1,)}
_OUTPUT_AXES = {"tile": "mn", "per_row": "m", "per_column": "n", "top": "m-"}


def resized(call: Call, sizes: Mapping[str, int]) -> Call:
    """With other values of m, n, k or expected_rows. Its tensors need to be meta tensors."""
    arguments = dict(call.arguments)
    for name, axes in _axes(call):
        shape = list(arguments[name].shape)
        for axis, size in enumerate(axes, -len(axes)):
            if size in sizes:
                packing = call.operands[name == "b"].element if name in ("a", "b") else None
                bits = packing.bits if packing and packing.packed and size == "k" else 8
                shape[axis] = sizes[size] * bits // 8
        arguments[name] = _reshaped(arguments[name], shape)
    arguments |= _resized_arguments(call, sizes)
    for operand in call.operands:
        if operand.scale.height:
            geometry = operand.geometry(call.spec, arguments[operand.name], call.shapes.groups)
            if operand.blocked:
                shape = [math.prod((*geometry.leading, *geometry.blocked_extents(operand.scale)))]
            else:
                extents = geometry.scale_extents(operand.scale)
                shape = [*geometry.leading, *extents[:: 1 if operand.name == "a" else -1]]
            scales = arguments[operand.scale_key]
            arguments[operand.scale_key] = _reshaped(
                scales.flatten() if operand.blocked else scales, shape
            )
    if "expected_rows" in sizes:
        arguments["expected_rows"] = sizes["expected_rows"]

    # Without its requirements, since a table may be only as long as these tokens need.
    taken = (*PRODUCT_KEYS, *call.read)
    tensors: dict[str, Any] = {name: x for name, x in arguments.items() if name in taken}
    tensors["out"] = [arguments.get(output_name(i)) for i in range(len(call.results))]
    return check_call(call.bare_spec, tensors)


def _resized_arguments(call: Call, sizes: Mapping[str, int]) -> dict[str, Tensor]:
    found = {}
    for of, function in call.functions.items():
        for name, node in function.program.arguments.items():
            tensor, axes = call.arguments[name], _ARGUMENT_AXES.get(node.op, ())
            if not (axes and isinstance(tensor, Tensor)):
                continue
            block = astuple(blocks_of(function.program, node)) if node.op == "blocks" else (1, 1)
            shape = list(tensor.shape)
            for position, axis in enumerate(axes, -len(axes)):
                if (size := _DOMAIN_AXES[of][axis]) in sizes:
                    shape[position] = ceil_div(sizes[size], block[axis])
            found[name] = _reshaped(tensor, shape)
    return found


def _axes(call: Call) -> Iterator[tuple[str, str]]:
    """A gather's source and a scatter's destination keep their sizes."""
    spec = call.spec
    yield "b", "kn"
    if spec.gather:
        gathered = "k" if spec.varlen == "k" else "m"
        yield from (("a", "mk".replace(gathered, "-")), ("a_index", gathered))
    else:
        yield "a", "mk"
    if call.second:
        yield from (("a2", "m-"), ("b2", "n"))
    if spec.scatter:
        yield "out_index", "m"
    for position, output in enumerate(call.program.outputs):
        if call.results[position].given and not spec.scatter:
            yield output_name(position), _OUTPUT_AXES[output.role]


def _reshaped(tensor: Tensor, shape: list[int]) -> Tensor:
    """Dimensions keep their order. Compact ones stay compact, and padded ones stay padded."""
    if tuple(shape) == tensor.shape:
        return tensor
    strides, reach, new_reach = list(tensor.stride()), 1, 1
    for axis in sorted(range(tensor.dim()), key=lambda i: (strides[i], tensor.shape[i], -i)):
        if stride := strides[axis]:
            padded = stride if stride >= new_reach else round_up(new_reach, ALIGNMENT)
            strides[axis] = new_reach if stride == reach else padded
            reach = stride * max(tensor.shape[axis], 1)
            new_reach = strides[axis] * max(shape[axis], 1)
    return meta_view(tensor, shape, strides)
