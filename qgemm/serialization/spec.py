"""A spec with its traced epilogue, as plans, operators and pickles hold it."""

from typing import Any

from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.quantizer import check_quantizer
from qgemm.frontend.ir.ops import OPS
from qgemm.frontend.ir.program import (
    ARGUMENTS,
    KEPT,
    MAX_TOP,
    RESHAPES,
    Columns,
    Node,
    Output,
    Program,
    Quantized,
)
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.frontend.spec import PROLOGUES, Spec
from qgemm.serialization.schema import (
    COUNT,
    Closed,
    Later,
    Nullable,
    built,
    record_of,
    without_defaults,
)

Record = dict[str, Any]

_LEAVES = "accumulator", "constant", "row_index", "column_index", "group_index", *ARGUMENTS
_AXIS = range(2)
COLUMNS = Closed(exponent=range(-64, 64), folds=[COUNT])
NODE = Closed(
    op={*_LEAVES, "cast", *RESHAPES, *KEPT, *OPS},
    inputs=[COUNT],
    kind={"float", "int", "bool"},
    detail=str,
    columns=Nullable(COLUMNS),
)
OUTPUT = Closed(
    node=COUNT,
    columns=COLUMNS,
    dtype=str | None,
    reduction=Nullable(set(REDUCTIONS)),
    axis=Nullable(_AXIS),
    # (kind of scale, element, rounding), the axis, the global scale's node, and which result
    quantized=Nullable(((str, str, str), _AXIS, COUNT, {"values", "scales"})),
    scale_layout=Later(str, "plain"),
    k=Later(range(MAX_TOP + 1), 0),
)
PROGRAM = Closed(nodes=[NODE], outputs=[OUTPUT], returns_tuple=bool)
EPILOGUE = Closed(
    name=str,
    program=PROGRAM,
    defaults=[(str, bool | int | float)],
    fixed=[(str, str)],
    unread=[str],
)
# Its keys are the public fields of `Spec`, which checks their values. A new one is `Later`.
SPEC = Closed(
    a_layout=str | None,
    b_layout=str | None,
    out_layout=str,
    a_dtype=str | None,
    b_dtype=str | None,
    out_dtype=Nullable(set(dtypes.BYTES)),
    varlen=str | None,
    gather=bool,
    scatter=bool,
    a_scale=str | None,
    b_scale=str | None,
    scale_layout=str,
    symmetric=bool,
    epilogue=EPILOGUE,
    batch_invariant=bool,
    constant_b=Later(bool, False),
    a_prologue=Later(Nullable(EPILOGUE), None),
    b_prologue=Later(Nullable(EPILOGUE), None),
)
_FLAGS = [key for key, schema in SPEC.items() if schema in (bool, Later(bool, False))]


def write_spec(spec: Spec) -> Record:
    assert isinstance(spec.epilogue, TracedEpilogue)
    out_dtype = spec.out_dtype and dtypes.name_of(spec.out_dtype)
    record = record_of(spec, SPEC, out_dtype=out_dtype, epilogue=write_epilogue(spec.epilogue))
    record |= {key: record[key] and write_epilogue(record[key]) for key in PROLOGUES}
    record |= {key: bool(record[key]) for key in _FLAGS}  # Spec takes 1 for True
    return without_defaults(record, SPEC)


def read_spec(record: Record) -> Spec:
    out_dtype = record["out_dtype"] and dtypes.from_name(record["out_dtype"])
    functions = {key: read_epilogue(record[key]) for key in ("epilogue", *PROLOGUES) if record[key]}
    return built(Spec, record, out_dtype=out_dtype, **functions)


def write_epilogue(epilogue: TracedEpilogue) -> Record:
    return record_of(epilogue, EPILOGUE, program=write_program(epilogue.program))


def read_epilogue(record: Record) -> TracedEpilogue:
    return built(TracedEpilogue, record, program=read_program(record["program"]))


def write_program(program: Program) -> Record:
    nodes = [record_of(x, NODE, columns=_write_columns(x.columns)) for x in program.nodes]
    outputs = [_write_output(output) for output in program.outputs]
    return record_of(program, PROGRAM, nodes=nodes, outputs=outputs)


def read_program(record: Record) -> Program:
    nodes = tuple(built(Node, x, columns=_read_columns(x["columns"])) for x in record["nodes"])
    outputs = tuple(map(_read_output, record["outputs"]))
    roots = [x.node for x in outputs] + [x.quantized.global_scale for x in outputs if x.quantized]
    in_order = all(i < number for number, node in enumerate(nodes) for i in node.inputs)
    if not (in_order and roots and max(roots) < len(nodes) and nodes[0].op == "accumulator"):
        raise ValueError("its epilogue lacks a node that it reads, or an output")
    for node in (node for node in nodes if node.op in KEPT):
        if node.reduction not in REDUCTIONS or bool(node.reduced_block > 0) != bool(node.columns):
            raise ValueError(f"its epilogue has an unknown reduction, {node.detail!r}")
    return built(Program, record, nodes=nodes, outputs=outputs)


def _write_output(output: Output) -> Record:
    quantized = None
    if how := output.quantized:
        quantizer = how.quantizer.kind.name, how.quantizer.element.name, how.quantizer.rounding
        quantized = quantizer, how.axis, how.global_scale, how.part
    layout = "blocked" if how and how.quantizer.blocked else "plain"
    columns = _write_columns(output.columns)
    record = record_of(output, OUTPUT, columns=columns, quantized=quantized, scale_layout=layout)
    return without_defaults(record, OUTPUT)


def _read_output(record: Record) -> Output:
    record = dict(record)
    quantized, layout = None, record.pop("scale_layout")
    if (record["reduction"] == "topk") != (record["k"] > 0):
        raise ValueError(f"its reduction is {record['reduction']!r}, with k = {record['k']}")
    if record["quantized"]:
        (kind, element, rounding), axis, global_scale, part = record["quantized"]
        quantizer = check_quantizer(kind, element, rounding, ValueError, layout)
        quantized = Quantized(quantizer=quantizer, axis=axis, global_scale=global_scale, part=part)
    return built(Output, record, columns=_read_columns(record["columns"]), quantized=quantized)


def _write_columns(columns: Columns | None) -> Record | None:
    return None if columns is None else record_of(columns, COLUMNS)


def _read_columns(record: Record | None) -> Columns | None:
    return None if record is None else Columns(**record)
