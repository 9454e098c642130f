"""Sets `constant_b` where the graph itself shows that nothing can still be writing the weights.

qgemm's kernels overlap those before them, but an ordinary launch starts only once all earlier work
has ended. So a parameter is constant for a product that depends on one of Inductor's own kernels.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from qgemm.serialization.operator import from_text, to_text
from qgemm.torch.backend import nodes
from qgemm.torch.backend.fused_op import matmul_fused
from qgemm.torch.backend.nodes import elements_of, is_tensor, op_of, value_of

_PARAMETER = "qgemm_parameter"
_NEVER_COPIED = ("aten.permute", "aten.slice", "aten.select", "aten.unsqueeze", "aten.alias")
_REDUCTIONS = ("aten.sum", "aten.mean", "aten.amax")
_ALIGNMENT = 16  # Inductor copies an input that is less aligned


def mark_parameters(graph: Graph, positions: Iterable[int]) -> None:
    inputs = graph.find_nodes(op="placeholder")
    for position in positions:
        inputs[position].meta[_PARAMETER] = True


def promise_constant_weights(graph: Graph) -> int:
    """Returns the number of products that got the promise."""
    settled: dict[Node, torch.device] = {}  # the nodes that follow an ordinary launch, and where
    count = 0
    for node in graph.nodes:
        device = _device_of(node)
        if node.meta.get("custom"):  # it may have a stream of its own
            continue
        follows = device and device in map(settled.get, node.all_input_nodes)
        if device and (follows or _launches(node)):
            settled[node] = device
        if follows and node.target is matmul_fused:
            tensors = dict(zip(node.args[1].split(), node.args[2], strict=False))
            if all(_is_parameter(tensors[name]) for name in ("b", "b_scale") if name in tensors):
                spec = replace(from_text(node.args[0])[0], constant_b=True)
                node.update_arg(0, to_text(spec, None))
                count += 1
    return count


def _device_of(node: Node) -> torch.device | None:
    """None for a size, which is known without waiting for its tensor."""
    value = value_of(node)
    first = value[0] if isinstance(value, list | tuple) and value else value
    return first.device if isinstance(first, torch.Tensor) else None


def _launches(node: Node) -> bool:
    """Whether Inductor surely launches a kernel for it. An element-wise node may be folded away."""
    if not is_tensor(node) or not all(map(nodes.is_never_zero, value_of(node).shape)):
        return False
    if op_of(node) in ("aten.embedding", "aten.var_mean"):
        return True
    source = node.all_input_nodes[0] if op_of(node) in _REDUCTIONS else None
    return source is not None and elements_of(source) > elements_of(node)


def _is_parameter(node: Node) -> bool:
    while op_of(node) in _NEVER_COPIED:
        node = node.all_input_nodes[0]
    if not node.meta.get(_PARAMETER) or any(map(nodes.has_effect, node.users)):
        return False
    offset = nodes.size_of(value_of(node).storage_offset() * value_of(node).element_size())
    return isinstance(offset, int) and offset % _ALIGNMENT == 0
