"""A plan's problem: the spec, the sizes, and what the planner saw of the tensors."""

from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.formats.elements import ELEMENTS
from qgemm.frontend.formats.scale_kinds import scale_kind
from qgemm.frontend.operands import Operand
from qgemm.frontend.storage import Copy, Storage
from qgemm.lowering.arithmetic import lower
from qgemm.lowering.problem import MAX_DIMENSION, GemmDesc, Problem
from qgemm.serialization.schema import COUNT, POSITIVE, Nullable
from qgemm.serialization.spec import SPEC, Record, read_spec, write_program, write_spec

_SIZE = range(MAX_DIMENSION + 1)
_ORDER = {"row", "col", "strided", "blocked"}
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
PROBLEM = {
    "spec": SPEC,
    # A form's other keys repeat the spec. They are written for 0.1.0, which reads them.
    "form": {
        "arithmetic": {"a": _OPERAND, "b": _OPERAND},
        "storages": [STORAGE],
        "grain": POSITIVE,
    },
    "m": _SIZE,
    "n": _SIZE,
    "k": _SIZE,
    "batches": _SIZE,
    "expected_rows": Nullable(COUNT),
    "copies": [COPY],
}


def write_problem(problem: Problem) -> Record:
    desc, arithmetic = problem.desc, problem.desc.arithmetic
    operands = {
        x.name: {"name": x.name, "element": x.element.name, "scale": scale, "blocked": x.blocked}
        for x, scale in ((arithmetic.a, problem.spec.a_scale), (arithmetic.b, problem.spec.b_scale))
    }
    spec = write_spec(problem.spec)
    return {
        "spec": spec,
        "form": {
            **{key: spec[key] for key in ("varlen", "gather", "scatter", "symmetric")},
            "arithmetic": operands | {"arch": arithmetic.arch},
            "program": write_program(desc.program),
            "storages": [write_storage(storage) for storage in desc.storages],
            "grain": desc.grain,
        },
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "batches": problem.batches,
        "expected_rows": problem.expected_rows,
        "copies": [_write_copy(copy) for copy in problem.copies],
    }


def read_problem(record: Record, arch: str) -> Problem:
    spec, stored = read_spec(record["spec"]), record["form"]
    assert isinstance(spec.epilogue, TracedEpilogue)
    a, b = (
        Operand(name, ELEMENTS[x["element"]], scale_kind(scale), x["blocked"])
        for name, scale in (("a", spec.a_scale), ("b", spec.b_scale))
        for x in [stored["arithmetic"][name]]
    )
    desc = GemmDesc(
        varlen=spec.varlen,
        gather=spec.gather,
        scatter=spec.scatter,
        symmetric=spec.symmetric,
        arithmetic=lower(a, b, arch),
        program=spec.epilogue.program,
        storages=tuple(map(_read_storage, stored["storages"])),
        grain=stored["grain"],
        epilogue_name=spec.epilogue.name,
    )
    return Problem(
        spec=spec,
        desc=desc,
        m=record["m"],
        n=record["n"],
        k=record["k"],
        batches=record["batches"],
        expected_rows=record["expected_rows"],
        copies=tuple(map(_read_copy, record["copies"])),
    )


def write_storage(storage: Storage) -> Record:
    return {
        "name": storage.name,
        "dtype": storage.dtype,
        "order": storage.order,
        "aligned": storage.aligned,
        "batching": storage.batching,
        "zero_unowned": storage.zero_unowned,
    }


def _read_storage(record: Record) -> Storage:
    return Storage(
        name=record["name"],
        dtype=record["dtype"],
        order=record["order"],
        aligned=record["aligned"],
        batching=record["batching"],
        zero_unowned=record["zero_unowned"],
    )


def _write_copy(copy: Copy) -> Record:
    return {
        "name": copy.name,
        "reason": copy.reason,
        "order": copy.order,
        "shape": copy.shape,
        "nbytes": copy.nbytes,
        "rearrangement": copy.rearrangement,
    }


def _read_copy(record: Record) -> Copy:
    return Copy(
        name=record["name"],
        reason=record["reason"],
        order=record["order"],
        shape=record["shape"],
        nbytes=record["nbytes"],
        rearrangement=record["rearrangement"],
    )
