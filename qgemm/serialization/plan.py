"""Format `qgemm.plan`. Loading reads the problem and the decisions, and derives the rest anew."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from qgemm.errors import PlanError
from qgemm.planner.arch.registry import candidate
from qgemm.planner.config.kernel import Layout, TileConfig
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan, make_plan
from qgemm.planner.target import TARGETS, Target
from qgemm.serialization.problem import PROBLEM, read_problem, write_problem
from qgemm.serialization.schema import POSITIVE, Later, parse, read_document, record_of, refusing
from qgemm.serialization.spec import Record

FORMAT, VERSION = "qgemm.plan", 2

PINS = "tile", "cluster", "stages", "schedule", "scheduler", "split_k", "swizzle", "max_sms"
LATER_PINS = ("swap_ab", "cluster_k", "tiled_scales")  # written only when they are set
# Version 1 knew only Hopper, and never split K: these `Later` keys came with version 2.
TARGET = {
    "name": str,
    "arch": str,
    "chip": Later(str, "sm_90a"),
    "sms": POSITIVE,
    "smem_bytes": POSITIVE,
    "l2_bytes": POSITIVE,
    "hbm_bytes_per_us": float,
    "cycles_per_us": float,
    "flops_per_cycle": POSITIVE,
    "unthrottled_gain": Later(POSITIVE, 1),
}
PLAN = {
    "tile": (POSITIVE, POSITIVE, POSITIVE),
    "cluster": (POSITIVE, POSITIVE),
    "schedule": str,
    "scheduler": str,
    "stages": POSITIVE,
    "splits": Later(bool, False),
    "cluster_k": Later(POSITIVE, 1),
    "pingpong": Later(bool, False),  # for a swapped schedule
    # The cost model's two decisions, which pins override. Zero parts of a tile means stream-K.
    "estimate": {"swizzle": POSITIVE, "parts": Later(range(2**31), 1)},
    "pins": dict,  # checked as a user's are
    "target": TARGET,
    "problem": PROBLEM,
}
# Keys outside `PLAN`, such as these, are written for people, tools and 0.1.0, and never read.
_ROLE = "name", "first_warp", "warps", "registers", "duty"
_REGION = "name", "offset", "nbytes"
_ESTIMATE = "us", "tiles", "clusters", "swizzle", "parts", "l2_bytes", "hbm_bytes", "limits"


def to_json(plan: Plan) -> str:
    config = plan.config
    document = {
        "format": FORMAT,
        "version": VERSION,
        "arch": plan.arch,
        "tile": plan.tile,
        "cluster": plan.cluster,
        "schedule": plan.schedule,
        "scheduler": plan.scheduler,
        "stages": plan.stages,
        "splits": config.splits,
        "cluster_k": plan.cluster_k,
        "pingpong": config.tiling.layout.pingpong,
        "split_k": plan.split_k,
        "swizzle": plan.swizzle,
        "predicted_us": plan.predicted_us,
        "smem_bytes": plan.smem_bytes,
        "roles": [record_of(role, _ROLE) for role in plan.roles],
        "shared_memory": [record_of(region, _REGION) for region in config.regions],
        "tensor_memory": [record_of(region, _REGION) for region in config.tmem],
        "estimate": record_of(plan.estimate, _ESTIMATE),
        "pins": write_pins(plan.pins),
        "target": record_of(plan.target, TARGET),
        "problem": write_problem(plan.problem),
    }
    return json.dumps(document)


def from_json(text: str | bytes) -> Plan:
    with refusing(PlanError, "text is not a usable qgemm plan"):
        return read_plan(parse(text))


def plans_in(path: Path) -> Iterator[Plan]:
    """A file holds one plan or several, each on a line or pretty-printed."""
    data, decoder = path.read_bytes(), json.JSONDecoder()
    with refusing(PlanError, f"{path} is not a usable qgemm plan"):
        text, start = data.decode(json.detect_encoding(data)).rstrip(), 0
        while not start or start < len(text):
            _, end = decoder.raw_decode(text, len(text) - len(text[start:].lstrip()))
            yield read_plan(parse(text[start:end]))
            start = end


def read_plan(document: Record) -> Plan:
    record = read_document(document, FORMAT, VERSION, PLAN)
    target, pins = _read_target(record["target"]), Pins.parse(record["pins"])
    problem = read_problem(record["problem"], target.arch)
    # Parsing them as pins also refuses an unknown schedule or scheduler.
    named = Pins.parse({key: record[key] for key in ("schedule", "scheduler")}).layout
    tiling = TileConfig(
        tile=record["tile"][:2],
        cluster=record["cluster"],
        layout=Layout(record["pingpong"] or named.pingpong, named.swap_ab),
        scheduler=record["scheduler"],
        stages=record["stages"],
        splits=record["splits"],
        cluster_k=record["cluster_k"],
    )
    plan = make_plan(problem, target, pins, candidate(problem.desc, tiling, target))
    decided = record["estimate"]  # today's cost model might decide otherwise
    estimate = plan.estimate._replace(swizzle=decided["swizzle"], parts=decided["parts"])
    return replace(plan, estimate=estimate)


def write_pins(pins: Pins) -> Record:
    later = {key: getattr(pins, key) for key in LATER_PINS if getattr(pins, key) is not None}
    return record_of(pins, PINS) | later


def _read_target(record: Record) -> Target:
    """A figure that is not stored is that of the known GPU of this name, or else of this chip."""
    alike = [x for x in TARGETS.values() if (x.arch, x.chip) == (record["arch"], record["chip"])]
    if not alike:
        raise ValueError(f"its target is {record['chip']} ({record['arch']}), which is unknown")
    if not all(0 < record[key] < 2**31 for key in ("hbm_bytes_per_us", "cycles_per_us")):
        raise ValueError("its target's bandwidth or clock cannot be right")
    known = next((known for known in alike if known.name == record["name"]), alike[0])
    return replace(known, **record)
