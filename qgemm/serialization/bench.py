"""Format `qgemm.bench`: the figures of `qgemm bench --json`."""

import json
from typing import Any

from qgemm.errors import Error
from qgemm.serialization import schema
from qgemm.serialization.schema import Later, Nullable

FORMAT, VERSION = "qgemm.bench", 1

_CASE = {
    "case": str,
    "flops": int | float,
    "bytes": int,
    "error": float,  # relative to torch's result
    "us": dict,  # for each contender
    "speedup": float,  # the best peer's time over qgemm's
    "floor_us": Later(Nullable(float), None),  # its bytes at the speed of a device copy
}
BENCH = {"gpu": str, "qgemm": str, "torch": str, "runs": int, "cases": [_CASE]}


def encode(report: dict[str, Any]) -> str:
    document = {"format": FORMAT, "version": VERSION} | schema.conform(report, BENCH)
    cases = [schema.without_defaults(case, _CASE) for case in document["cases"]]
    return json.dumps(document | {"cases": cases}, indent=1)


def decode(text: str | bytes) -> dict[str, Any]:
    with schema.refusing(Error, "text is not a usable qgemm benchmark"):
        return schema.read_document(schema.parse(text), FORMAT, VERSION, BENCH)
