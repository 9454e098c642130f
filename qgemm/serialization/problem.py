"""A plan's problem: the spec, the sizes, and what the planner saw of the tensors."""

from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.formats.elements import ELEMENTS
from qgemm.frontend.formats.scale_kinds import scale_kind
from qgemm.frontend.operands import Operand
from qgemm.frontend.storage import Copy, Storage
from qgemm.lowering.arithmetic import lower
from qgemm.lowering.problem import MAX_DIMENSION, GemmDesc, Problem
from qgemm.serialization.schema import COUNT, POSITIVE, Later, Nullable, record_of
from qgemm.serialization.spec import (
    PROGRAM,
    SPEC,
    Record,
    read_program,
    read_spec,
    write_program,
    write_spec,
)

_SIZE = range(MAX_DIMENSION + 1)
_ORDER = {"row", "col", "strided", "blocked", "tiled"}
_MODES = "varlen", "gather", "scatter", "symmetric"
_OPERAND = {"element": set(ELEMENTS), "blocked": bool}
STORAGE = {
    "name": str,
    "dtype": str,
    "order": _ORDER,
    "aligned": bool,
    "batching": {"shared", "own", "repeated"},
    "zero_unowned": bool,
}
COPY = {
    "name": str,
    "reason": str,
    "order": _ORDER,
    "shape": [COUNT],
    "nbytes": int,
    "rearrangement": {"none", "spread groups", "unblock"},
}
_LAUNCH = {
    "spec": SPEC,
    # The `GemmDesc`. Its other keys repeat the spec. They are written for 0.1.0, which reads them.
    "form": {
        "arithmetic": {"a": _OPERAND, "b": _OPERAND},
        "storages": [STORAGE],
        "grain": POSITIVE,
        "first_sweep": Later(Nullable(PROGRAM), None),  # of an epilogue that `passes` finish
    },
    "m": _SIZE,
    "n": _SIZE,
    "k": _SIZE,
    "batches": _SIZE,
    "expected_rows": Nullable(COUNT),
    "copies": [COPY],
}
PROBLEM = _LAUNCH | {"passes": Later([_LAUNCH], ())}


def write_problem(problem: Problem) -> Record:
    desc, arithmetic = problem.desc, problem.desc.arithmetic
    operands = {
        x.name: {"name": x.name, "element": x.element.name, "scale": scale, "blocked": x.blocked}
        for x, scale in ((arithmetic.a, problem.spec.a_scale), (arithmetic.b, problem.spec.b_scale))
    }
    spec = write_spec(problem.spec)
    form = {
        **{key: spec[key] for key in _MODES},
        "arithmetic": operands | {"arch": arithmetic.arch},
        "program": write_program(desc.program),
        "storages": [record_of(storage, STORAGE) for storage in desc.storages],
        "grain": desc.grain,
    }
    copies = [record_of(copy, COPY) for copy in problem.copies]
    record = record_of(problem, _LAUNCH, spec=spec, form=form, copies=copies)
    if problem.passes:
        form["first_sweep"] = form["program"]
        record["passes"] = list(map(write_problem, problem.passes))
    return record


def read_problem(record: Record, arch: str) -> Problem:
    spec, stored = read_spec(record["spec"]), record["form"]
    assert isinstance(spec.epilogue, TracedEpilogue)
    a, b = (
        Operand(name, ELEMENTS[x["element"]], scale_kind(scale), x["blocked"], prologue=prologue)
        for name, scale in (("a", spec.a_scale), ("b", spec.b_scale))
        for x, prologue in [(stored["arithmetic"][name], getattr(spec, f"{name}_prologue"))]
    )
    first_sweep, whole = stored["first_sweep"], spec.epilogue.program
    if bool(first_sweep) != bool(record.get("passes")):
        raise ValueError("it has only one of first_sweep and passes")
    desc = GemmDesc(
        **{key: getattr(spec, key) for key in _MODES},
        arithmetic=lower(a, b, arch),
        program=read_program(first_sweep) if first_sweep else whole,
        storages=tuple(Storage(**storage) for storage in stored["storages"]),
        grain=stored["grain"],
        epilogue_name=spec.epilogue.name,
    )
    sizes = {key: record[key] for key in ("m", "n", "k", "batches", "expected_rows")}
    copies = tuple(Copy(**copy) for copy in record["copies"])
    passes = tuple(read_problem(each, arch) for each in record.get("passes", ()))
    return Problem(**sizes, spec=spec, desc=desc, copies=copies, passes=passes)
