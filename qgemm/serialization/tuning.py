"""Format `qgemm.tuning`, and the digest that its entries are filed under."""

import hashlib
import json
from typing import NamedTuple

from qgemm.frontend.spec import PROLOGUES
from qgemm.lowering.problem import Problem
from qgemm.planner.pins import Pins
from qgemm.serialization.plan import write_pins
from qgemm.serialization.schema import Later, parse, read_document
from qgemm.serialization.spec import SPEC, Record, write_spec

FORMAT, VERSION = "qgemm.tuning", 1

_PRODUCT = {"target": str, "sms": int, "m": int, "n": int, "k": int, "batches": int, "form": str}
TUNING = {"entries": [_PRODUCT | {"pins": dict, "us": float}]}
_INDICES = "batch_order", "cu_seqlens", "offs", "counts", "a_index", "out_index"


class Product(NamedTuple):
    """What a winner is filed under. Its fields are an entry's keys."""

    target: str
    sms: int
    m: int
    n: int
    k: int
    batches: int
    form: str  # the digest of its `GemmDesc`


class Winner(NamedTuple):
    pins: Pins
    us: float


Winners = dict[Product, Winner]


def encode(winners: Winners) -> str:
    entries = [
        product._asdict()
        | {"pins": {key: x for key, x in write_pins(pins).items() if x is not None}, "us": us}
        for product, (pins, us) in sorted(winners.items())
    ]
    lines = ",\n".join(map(json.dumps, entries))
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{lines}\n]}}\n'


def decode(text: str | bytes) -> Winners:
    winners = {}
    for entry in read_document(parse(text), FORMAT, VERSION, TUNING)["entries"]:
        winner = Winner(Pins.parse(entry.pop("pins")), entry.pop("us"))
        winners[Product(**entry)] = winner
    return winners


def digest(problem: Problem) -> str:
    return hashlib.sha256(canonical_text(problem).encode()).hexdigest()[:24]


def canonical_text(problem: Problem) -> str:
    """Frozen: one changed character loses every user's entries.

    It is a Python literal of words and numbers. A later field of the spec joins it where it is not
    at its default, so the text of older products stays.
    """
    spec, storages = write_spec(problem.spec), problem.desc.storages
    modes = "varlen", "gather", "scatter", "symmetric", "batch_invariant"
    facts = (
        tuple(getattr(problem.spec, key) for key in modes),  # unconverted: 1 and True file apart
        (spec["a_scale"], spec["b_scale"], spec["scale_layout"], problem.expected_rows),
        [(x.name, x.dtype, x.order) for x in storages if x.name not in _INDICES],
        _program_text(spec["epilogue"]["program"]),
    )
    spec.pop("constant_b", None)  # the kernel is the same
    spec |= {key: _program_text(spec[key]["program"]) for key in PROLOGUES if key in spec}
    later = {key: value for key, value in spec.items() if isinstance(SPEC[key], Later)}
    return repr(facts) + (json.dumps(later, sort_keys=True) if later else "")


def _program_text(program: Record) -> str:
    lines = [f"%{i}: {_node_text(node)}" for i, node in enumerate(program["nodes"])]
    return "\n".join([*lines, "return " + ", ".join(map(_output_text, program["outputs"]))])


def _node_text(node: Record) -> str:
    width = ""
    if node["columns"]:
        power = node["columns"]["exponent"]
        width = "[n]" if power == 0 else f"[{2**power}n]" if power > 0 else f"[n/{2**-power}]"
    operands = [node["detail"]] * bool(node["detail"]) + [f"%{i}" for i in node["inputs"]]
    return f"{node['kind']}{width} = {node['op']}({', '.join(operands)})"


def _output_text(output: Record) -> str:
    value = f"%{output['node']}"
    if output["quantized"]:
        quantizer, axis, scale, part = output["quantized"]
        options = f"{', '.join(quantizer)}, axis={axis}, global_scale=%{scale}"
        options += ", blocked" * ("scale_layout" in output)
        return f"quantize({value}, {options}).{part}"
    if "k" in output:
        return f"topk({value}, {output['k']}) as {output['dtype']}"
    if output["reduction"]:
        return f"{output['reduction']}({value}, axis={output['axis']})"
    return f"{value} as {output['dtype']}" if output["dtype"] else value
