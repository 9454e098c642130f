"""Which values a kernel may store in place of a node, and the views that make one look like it."""

from torch.fx import Node

from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.nodes import CAST, op_of, shape_of, size_of, value_of
from qgemm.torch.backend.region import Region
from qgemm.torch.backend.terms import Term, in_order

_ZERO_IF_ANY = {"aten.mul"}
_ZERO_IF_FIRST = {CAST, "aten.div", "aten.neg", "aten.clone", "aten.relu", "aten.tanh", "aten.sum"}
_ZERO_IF_ALL = {"aten.add", "aten.sub", "aten.cat", "aten.slice_scatter"}
_SELECTS = {"aten.where", "aten.bitwise_and", "aten.bitwise_or", "aten.logical_and"}
_SELECTS |= {"aten.logical_or"}


def storable_terms(region: Region) -> set[Term]:
    terms = {
        x
        for x in region.members.values()
        if (x.reduction.returns if x.reduction else _has_strides(x))
    }
    return terms - _defined_past_groups(region) if region.product.has_ragged_rows else terms


def _has_strides(term: Term) -> bool:
    """The node's strides must be those of a row-major result. Views are left in the graph."""
    if term.kind == "view" or not term.varying.is_full:
        return False
    shape, strides, step = shape_of(term.node), value_of(term.node).stride(), 1
    for dim in reversed(term.varying.dims):
        if size_of(strides[dim]) != step:
            return False
        step *= shape[dim]
    return True


def _defined_past_groups(region: Region) -> set[Term]:
    """In rows that no group owns, torch's product is undefined and every result of qgemm's is zero.

    A graph may mask those rows, so a value that follows a mask must be zero where the product is.
    """
    zero, masked = {region.root.node}, set[Term]()
    for term in in_order(list(region.members.values())):
        node, op = term.node, op_of(term.node)
        given = node.args[0] if op == "aten.cat" else node.args
        zeros = [x in zero if isinstance(x, Node) else x == 0 for x in given]  # type: ignore[union-attr]
        if (
            (term.kind == "constant" and node.args[-1] == 0)
            or ((term.kind == "view" or op in _ZERO_IF_FIRST) and zeros[0])
            or (op in _ZERO_IF_ANY and any(zeros))
            or (op in _ZERO_IF_ALL and all(zeros[:2]))
            or (op == "aten.where" and all(zeros[1:]))
        ):
            zero.add(node)
        if op in _SELECTS or not masked.isdisjoint(term.inputs):
            masked |= {term} if node in region.members else set()
    return {term for term in masked if term.node not in zero}


def in_place_of(editor: Editor, term: Term, result: Node) -> Node:
    """A result of the kernel, with the shape and the strides of the term's node."""
    if term.reduction:
        return term.reduction.finish(editor, result)
    shape, order = shape_of(term.node), term.varying.dims
    order += [dim for dim in range(len(shape)) if dim not in order]
    if term.varying.dims == sorted(term.varying.dims):
        return editor.reshape(result, shape)
    result = editor.reshape(result, [shape[dim] for dim in order])
    return editor.permute(result, [order.index(dim) for dim in range(len(shape))])
