"""Turns an attention with one query, as in decoding, into `attend`'s two products."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qgemm.torch.attending import DTYPES, attend, has_few_heads
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.nodes import RESHAPES, hint_of, op_of, shape_of, value_of

NAME = "qgemm::attend"
_ATTENTIONS = {
    f"aten._scaled_dot_product_{kind}"
    for kind in (
        "cudnn_attention",
        "efficient_attention",
        "flash_attention",
        "flash_attention_for_cpu",
    )
}

torch.library.define(
    NAME,
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale) -> Tensor",
    tags=[torch.Tag.flexible_layout],
)
torch.library.impl(NAME, ("cpu", "cuda"), attend)


@torch.library.register_fake(NAME)
def _result(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def replace_decoding_attention(graph: Graph) -> int:
    """Returns how many it replaced."""
    editor = Editor(graph)
    found = [x for x in graph.nodes if op_of(x) in _ATTENTIONS and x.target is not operator.getitem]
    return sum(_replace(editor, node) for node in found)


def _replace(editor: Editor, node: Node) -> bool:
    root: Any = node.graph.owning_module
    normalized: Any = node.normalized_arguments(root, normalize_to_only_use_kwargs=True)
    given = normalized.kwargs
    q, k, v = given["query"], _before_repeating(given["key"]), _before_repeating(given["value"])
    if shape_of(k)[:3] != shape_of(v)[:3]:
        k, v = given["key"], given["value"]
    mask, scale = given.get("attn_bias", given.get("attn_mask")), given.get("scale")
    results = [x for x in node.users if x.users]  # a backward pass reads more than the first
    if [x.args[1] for x in results] != [0] or given.get("dropout_p") or given.get("is_causal"):
        return False
    fixed = *shape_of(k)[1:], scale or 1  # a growing cache has a symbolic length
    if shape_of(q)[2] != 1 or not all(isinstance(x, int | float) for x in fixed):
        return False
    if value_of(q).dtype not in DTYPES or not value_of(results[0]).is_contiguous():
        return False
    if k is given["key"] and not has_few_heads(*map(hint_of, value_of(k).shape[:2])):
        return False  # else the copies that it saves outweigh any loss
    editor.move_to(results[0])
    if mask is not None:
        shape = shape_of(mask)
        is_shared = len(shape) == 4 and (shape[1] == 1 or not value_of(mask).stride(1))
        if not is_shared or shape[3] != shape_of(k)[2]:
            return False
        mask = editor.call(torch.ops.aten.slice.Tensor, mask, 1, 0, 1)
    arguments = q, k, v, mask, shape_of(k)[-1] ** -0.5 if scale is None else scale
    results[0].replace_all_uses_with(editor.call(torch.ops.qgemm.attend.default, *arguments))
    inputs = node.all_input_nodes
    for dead in (*node.users, node):  # it counts as random, so nothing else would remove it
        node.graph.erase_node(dead)
    editor.commit(inputs)
    return True


def _before_repeating(node: Node) -> Node:
    """Keys or values as they were before each head was copied for the queries that share it."""
    source = node
    for allowed in (RESHAPES, {"aten.clone"}, {"aten.expand"}, {"aten.unsqueeze"}):
        if op_of(source) not in allowed:
            return node
        last, source = source, source.all_input_nodes[0]
    batch, heads, *rest = shape_of(node)
    kv_heads = shape_of(last)[1]
    shapes = [shape_of(x) for x in (source, last, node.all_input_nodes[0])]
    repeating = [(batch, kv_heads, *copies, *rest) for copies in ((), (1,), (heads // kv_heads,))]
    return source if shapes == repeating else node
