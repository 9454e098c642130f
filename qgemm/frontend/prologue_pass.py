"""A prologue as an epilogue of its own, which stores its values and has a derived gradient."""

from functools import lru_cache

from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.formats.dtypes import kind_of
from qgemm.frontend.ir.blocks import Blocks, blocks_of
from qgemm.frontend.ir.program import Columns, Output
from qgemm.frontend.ir.trace import Trace, active_trace

OPERAND = "ql.operand"  # the `Tile` that stands for the prologue's first parameter

_ACROSS = {"per_row": "per_column", "row_index": "column_index"}
_ACROSS |= {other: op for op, other in _ACROSS.items()}


@lru_cache(maxsize=256)
def as_epilogue(prologue: TracedEpilogue, transposed: bool) -> TracedEpilogue:
    """With `transposed`, it takes and gives the transpose of each matrix."""
    program, trace = prologue.program, Trace("float")
    numbers = [trace.add("tile", (), program.nodes[0].kind, OPERAND, trace.accumulator)]
    token = active_trace.set(trace)
    try:
        for node in program.nodes[1:]:
            if node.op == "blocks":
                blocks = blocks_of(program, node)
                blocks = Blocks(blocks.columns, blocks.rows) if transposed else blocks
                numbers.append(blocks.read(trace, node.detail, node.kind).node)
                continue
            op = _ACROSS.get(node.op, node.op) if transposed else node.op
            inputs = [numbers[i] for i in node.inputs]
            has_columns = op in ("tile", "per_column", "column_index")
            width = trace.accumulator if has_columns else trace.common_width(inputs)
            numbers.append(trace.add(op, inputs, node.kind, node.detail, width))
    finally:
        active_trace.reset(token)
    (output,) = program.outputs
    value = numbers[output.node]
    if output.dtype:  # the stated rounding comes before the product's
        width, kind = trace.widths[value], kind_of(output.dtype)
        value = trace.add("cast", [value], kind, output.dtype, width)
    traced = trace.finish([Output(value, Columns())], returns_tuple=False)
    return TracedEpilogue(prologue.name, traced, (), (), ())
