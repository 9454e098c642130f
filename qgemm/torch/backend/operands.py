"""Work on an operand that the kernel can do as it loads: a gather, a widening or a prologue."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from qgemm.frontend.prologue import Prologue
from qgemm.torch.backend import nodes
from qgemm.torch.backend.arguments import as_argument
from qgemm.torch.backend.cut import LAUNCH_US
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.elementwise import FP8
from qgemm.torch.backend.frames import Frame
from qgemm.torch.backend.functions import operations_of, write_function
from qgemm.torch.backend.nodes import argument, bytes_of, is_tensor, op_of, shape_of, value_of
from qgemm.torch.backend.products import Product
from qgemm.torch.backend.terms import Inputs, in_order

aten = torch.ops.aten

_NARROW = (torch.int8, *FP8)
_HALVES = (torch.bfloat16, torch.float16)


class Intake(NamedTuple):
    """Changes to a product's spec and tensors, and the work of Inductor's that they replace."""

    options: dict[str, Any]
    tensors: dict[str, Node]
    operations: list[str]
    launches: int = 0
    nbytes: int = 0

    def saved_us(self, bytes_per_us: float) -> float:
        return self.launches * LAUNCH_US + self.nbytes / bytes_per_us


AS_GIVEN = Intake({}, {}, [])


def find_intake(editor: Editor, product: Product, rounds_all: bool) -> Intake | None:
    if product.options.keys() - {"varlen"}:
        return None
    found = _gather(editor, product)
    for name in "ba" if product.options.get("varlen") is None else "":
        found = found or _prologue(editor, product, name, rounds_all)
    return found


def _is_only_for(product: Product, node: Node) -> bool:
    read = [product.bias, *(operand.node for operand in product.tensors.values())]
    uses = [nodes.base_of(x) for x in read if x].count(node)
    return list(nodes.consumers(node)) == [product.node] and uses == 1


def _gather(editor: Editor, product: Product) -> Intake | None:
    a = product.tensors["a"].node
    if op_of(a) != "aten.index" or product.options.get("varlen") == "k":
        return None
    source, (index, *others) = argument(a, 0, ""), argument(a, 1, "indices")
    if others or not is_tensor(index) or (len(shape_of(source)), len(shape_of(index))) != (2, 1):
        return None
    if not (_is_only_for(product, a) and nodes.is_in_memory(source)):
        return None
    # Indexing the row numbers keeps torch's meaning: a negative index wraps, and a bad one raises.
    count = editor.size(shape_of(source)[0])
    details = {"dtype": torch.int32, "device": value_of(a).device, "requires_grad": False}
    rows = editor.call(torch.ops.prims.iota.default, count, start=0, step=1, **details)
    tensors = {"a": source, "a_index": editor.call(aten.index.Tensor, rows, [index])}
    return Intake({"gather": True}, tensors, ["gather"], nbytes=2 * bytes_of(a))


def _prologue(editor: Editor, product: Product, name: str, rounds_all: bool) -> Intake | None:
    operand = product.tensors[name].node
    base, dtype = nodes.base_of(operand), value_of(operand).dtype
    if dtype not in _HALVES or not nodes.is_generated(base) or not _is_only_for(product, base):
        return None
    term = Inputs(product.node, base).operand(operand, Frame.of_result(shape_of(operand)))
    terms = in_order([term] if term else [])
    sources = [x.node for x in terms if x.kind == "argument" and is_tensor(x.node)]
    whole = [x for x in terms if x.kind == "argument" and x.varying.is_full and is_tensor(x.node)]
    # Inductor's kernel stays if it must make one of the sources.
    if not (term and whole) or any(nodes.is_generated(nodes.base_of(x)) for x in sources):
        return None
    main = min(whole, key=lambda x: value_of(x.node).element_size())
    held = value_of(main.node).dtype
    given = editor.reshape(as_argument(editor, main.node, main.varying), shape_of(operand))
    copied = value_of(given).untyped_storage() is not value_of(main.node).untyped_storage()
    if copied or held not in (dtype, torch.float32, *_NARROW):
        return None
    operations = operations_of([term])
    saved = {"launches": 1, "nbytes": bytes_of(base) + sum(map(bytes_of, sources))}
    if (name, operations) == ("b", ["cast"]) and held in _NARROW and _widens_exactly(terms):
        return Intake({}, {"b": given}, ["b's cast"], **saved)
    function, arguments = write_function(editor, [term], rounds_all, main)
    labels = [f"{name}'s {operation}" for operation in operations]
    return Intake(
        {f"{name}_prologue": Prologue(function)}, {name: given} | arguments, labels, **saved
    )


def _widens_exactly(terms: list[Any]) -> bool:
    return all(value_of(x.node).is_floating_point() for x in terms if x.kind == "operation")
