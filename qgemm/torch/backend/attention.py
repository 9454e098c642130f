"""Turns an attention with one query, as in decoding, into `attend`'s two products."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qgemm.torch.attending import DTYPES, attend
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.nodes import RESHAPES, is_tensor, op_of, shape_of, value_of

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
    names = (x.name for x in node.target._schema.arguments)  # type: ignore[union-attr]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    q, k, v = (given[name] for name in ("query", "key", "value"))
    mask, results = (
        given.get("attn_bias", given.get("attn_mask")),
        [x for x in node.users if x.users],
    )
    assert isinstance(q, Node) and isinstance(k, Node) and isinstance(v, Node)
    # A backward pass reads the other results, and a growing cache has a symbolic length.
    if [x.args[1] for x in results] != [0] or given.get("dropout_p") or given.get("is_causal"):
        return False
    if (
        shape_of(q)[2] != 1
        or not isinstance(shape_of(k)[2], int)
        or value_of(q).dtype not in DTYPES
    ):
        return False
    if not is_tensor(results[0]) or not value_of(results[0]).is_contiguous():
        return False
    editor.move_to(results[0])
    if isinstance(mask, Node):
        if shape_of(mask)[1] != 1 and value_of(mask).stride(1):  # each head has its own
            return False
        mask = editor.call(torch.ops.aten.slice.Tensor, mask, 1, 0, 1)
    if shape_of(_before_repeating(k))[:3] == shape_of(_before_repeating(v))[:3]:
        k, v = _before_repeating(k), _before_repeating(v)
    scale = given.get("scale")
    scale = shape_of(q)[-1] ** -0.5 if scale is None else scale
    if not isinstance(scale, int | float):
        editor.commit()
        return False
    results[0].replace_all_uses_with(
        editor.call(torch.ops.qgemm.attend.default, q, k, v, mask, scale)
    )
    editor.commit(list(node.users))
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
