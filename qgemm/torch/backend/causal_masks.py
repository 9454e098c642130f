"""Finds attention masks that are causal whatever the inputs, before autograd.

Code that asks for `is_causal` eagerly often builds the mask while it is traced, since it cannot
then look at values. With a mask, torch's kernels skip nothing, and take over twice as long.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.multiprocessing.reductions import StorageWeakRef

from qgemm import compat

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
# What masks are made of. None of these is random, or writes to a tensor.
_FUNCTIONS = """add and_ arange bitwise_and bitwise_not bitwise_or bool cat cumsum diff eq expand
    float full full_like ge getitem gt invert le logical_and logical_not logical_or long lt
    masked_fill ne new_full new_ones new_zeros ones ones_like or_ reshape sub to tril triu unsqueeze
    view where zeros zeros_like"""
# Dynamo records an operator as a function of `operator`, or as a method such as `__eq__`.
_NAMES = {x for name in _FUNCTIONS.split() for x in (name, f"__{name.removesuffix('_')}__")}
_TORCHS_AND_PYTHONS = "torch", "_operator"


def replace_causal_masks(module: GraphModule) -> int:
    """Returns how many attentions got `is_causal` in place of their mask."""
    is_causal = cache(_is_causal)
    count = _replace(module, {}, is_causal)
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            name, *arguments = node.args
            body: Any = module.get_submodule(name.target)
            passed = dict(zip(body.graph.find_nodes(op="placeholder"), arguments, strict=False))
            count += _replace(body, passed, is_causal)
    return count


def _replace(module: GraphModule, passed: dict[Any, Any], is_causal: Callable[..., bool]) -> int:
    """`passed` has what the enclosing graph gives a checkpointed one for each of its inputs."""
    count = 0
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
        mask = passed.get(given.get("attn_mask"), given.get("attn_mask"))
        if not isinstance(mask, Node) or given.get("is_causal"):
            continue
        sizes = [_example(given[name]).shape[-2] for name in ("query", "key")]
        if all(isinstance(size, int) for size in sizes) and is_causal(mask, *sizes):
            node.args, node.kwargs = (), given | {"attn_mask": None, "is_causal": True}
            count += 1
    if count:
        module.recompile()
    return count


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_causal(mask: Node, queries: int, keys: int) -> bool:
    if not (steps := _constant_steps(mask)):
        return False
    value = _evaluate(steps)
    if value.is_meta or type(value) is not Tensor:  # a model may be traced without its values
        return False
    causal = torch.ones(queries, keys, dtype=torch.bool, device=value.device).tril()
    if value.is_floating_point():  # added to the scores, so only -inf is sure to hide a key
        return bool((value == torch.where(causal, 0, -torch.inf)).all())
    return bool((value == causal).all())


def _evaluate(steps: list[Node]) -> Tensor:
    """As a graph of its own, which frees each step after its last use: masks can be large."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in steps:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[steps[-1]])
    return Interpreter(torch.nn.Module(), graph=graph).run()


def _memory(node: Node) -> StorageWeakRef | Node:
    try:
        return StorageWeakRef(_example(node).untyped_storage())
    except (AttributeError, NotImplementedError):  # a number, or a tensor such as `vmap`'s
        return node


def _written_memory(graph: Graph) -> set[StorageWeakRef | Node]:
    """A write through `.data` leaves the tensor's own version as it was."""
    tensors = (node for node in graph.nodes if isinstance(_example(node), Tensor))
    return {_memory(node) for node in tensors if compat.version_of(_example(node))}


def _constant_steps(mask: Node) -> list[Node]:
    """The nodes that make it, in order; none if it depends on an input or on anything unknown."""
    found, pending = set[Node](), [mask]
    while pending:
        if (node := pending.pop()) in found:
            continue
        is_method = node.op == "call_method"
        name = node.target if is_method else getattr(node.target, "__name__", None)
        is_known = is_method or getattr(node.target, "__module__", None) in _TORCHS_AND_PYTHONS
        if not is_known or name not in _NAMES:
            return []
        found.add(node)
        pending += node.all_input_nodes
    return sorted(found) if _written_memory(mask.graph).isdisjoint(map(_memory, found)) else []
