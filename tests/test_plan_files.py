"""A stored plan with any one part damaged is refused with a `PlanError`, or else is usable."""

import contextlib
import copy
import json
import pickle
import random

import pytest
import torch
from harness import meta

import qgemm
from qgemm import Plan, PlanError, Spec

JUNK = [None, True, -1, 0, 2**70, 1.5, float("nan"), "", "os.system", [], [[]], {}, {"a": 1}]
MISSING = object()


def stored():
    tensors = {"a": meta(300, 64), "b": meta(4, 64, 256), "bias": meta(256), "halves": True}
    tensors["offs"] = meta(4, dtype=torch.int32)
    spec = Spec(varlen="m", epilogue=qgemm.epilogues.swiglu)
    return qgemm.plan(spec, tensors, tile=(128, 128)).to_json()


def places(value, path=()):
    parts = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, part in parts:
        yield (*path, key)
        yield from places(part, (*path, key))


def damaged(document, path, junk):
    holder = document = copy.deepcopy(document)
    for key in path[:-1]:
        holder = holder[key]
    if junk is MISSING:
        del holder[path[-1]]
    else:
        holder[path[-1]] = junk
    return json.dumps(document)


def mutations(count):
    document = json.loads(stored())
    everything = [(path, junk) for path in places(document) for junk in (*JUNK, MISSING)]
    for path, junk in random.Random(0).sample(everything, min(count, len(everything))):
        yield path, junk, damaged(document, path, junk)


def test_any_damage_is_a_plan_error():
    refused = 0
    for _, _, text in mutations(400):
        try:
            plan = Plan.from_json(text)
        except PlanError as error:
            assert "not a usable qgemm plan" in str(error)
            refused += 1
        else:
            with contextlib.suppress(PlanError):  # its pins may no longer allow any rival
                assert repr(plan) and plan.to_json() and plan.explain()
    assert refused > 200


def test_foreign_and_cut_files_are_refused():
    text = stored()
    for foreign in (
        text[: len(text) // 2],
        "",
        "[]",
        "[" * 100_000,
        '{"traceEvents": []}',
        pickle.dumps(print),
    ):
        with pytest.raises(PlanError, match="not a usable qgemm plan"):
            Plan.from_json(foreign)
