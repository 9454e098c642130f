"""The tables of operations and reductions agree, and an unknown name is in none of them."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from cutlass import Int32
from harness import meta

import qgemm
import qgemm.language as ql
from qgemm.backends.common.dsl.flow import select
from qgemm.backends.common.epilogue import evaluator, leaves
from qgemm.backends.common.epilogue.maths import OPERATIONS
from qgemm.backends.common.epilogue.reducers import REDUCERS, Reducer
from qgemm.frontend.ir.interpret import interpret
from qgemm.frontend.ir.ops import OPS
from qgemm.frontend.ir.program import Columns, Node, Output, Program
from qgemm.frontend.ir.reducing import reduce
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.planner.config import footprint
from qgemm.planner.config.signature import partials_shape
from qgemm.serialization.spec import NODE

ACCUMULATOR = Node("accumulator", (), "float", columns=Columns())
PRIVATE = {"entropy", "variance", "softmax_total"}
UNKNOWN = Node("unknown", (0,), "float", columns=Columns())


def test_the_host_and_the_device_have_the_same_keys():
    assert OPS.keys() == OPERATIONS.keys()
    assert REDUCTIONS.keys() == REDUCERS.keys()
    assert {name.removeprefix("exact_") for name in REDUCTIONS} <= {*ql.__all__, *PRIVATE}
    assert footprint._COSTS.keys() == NODE["op"]


@pytest.mark.parametrize("name", sorted(REDUCTIONS.keys() - {"variance"}))  # no row is padded
def test_the_identity_changes_no_result(name):
    reduction, x = REDUCTIONS[name], torch.tensor([-3.0, 0.5, -7.0])
    x = x.long() if name.startswith("exact_") else x
    padded = torch.cat([x, x.new_tensor([reduction.identity])])
    assert reduction.meaning(padded, 0) == reduction.meaning(x, 0)


def test_an_unknown_operation_has_no_meaning_cost_or_code():
    program = Program((ACCUMULATOR, UNKNOWN), (Output(1, Columns()),), False)
    leaf = replace(UNKNOWN, inputs=())
    for attempt in (
        lambda: interpret(program, torch.ones(2, 2), {}),
        lambda: footprint.footprint(program),
        lambda: evaluator._apply(UNKNOWN, None, [(1.0, 2.0)]),
        lambda: leaves.uniform_leaf(leaf, mock.Mock()),
        lambda: leaves.ColumnLeaf(leaf, mock.MagicMock(), None, 1, 0),
    ):
        with pytest.raises(KeyError, match="unknown"):
            attempt()


def _reducing(name):
    @qgemm.epilogue
    def both_ways(acc):
        return reduce(name, acc, 0), reduce(name, acc, 1)

    return qgemm.Spec(epilogue=both_ways)


@pytest.mark.parametrize("run", [qgemm.plan, qgemm.reference])
def test_an_unknown_reduction_is_refused(run):
    x = torch.ones(8, 8, dtype=torch.bfloat16)
    with pytest.raises(KeyError, match="unknown"):
        run(_reducing("unknown"), {"a": x, "b": x})


def test_a_reduction_with_a_longer_state_is_an_entry_in_each_table(monkeypatch, tmp_path):
    def merge(states):
        best, at = states[0]
        for value, index in states[1:]:
            best, at = select(value > best, value, best), select(value > best, index, at)
        return best, at

    host = REDUCTIONS["max"]._replace(meaning=torch.argmax, state=(-math.inf, 0))
    device = Reducer(merge, lambda x, index: (x, Int32(index)), lambda s: type(s[0])(s[1]))
    monkeypatch.setitem(REDUCTIONS, "position", host)
    monkeypatch.setitem(REDUCERS, "position", device)
    monkeypatch.setenv("QGEMM_CACHE_DIR", str(tmp_path))
    spec, a, b = _reducing("position"), torch.randn(5, 8), torch.randn(8, 7)
    assert qgemm.matmul(spec, a=a, b=b)[1].tolist() == (a @ b).argmax(1).tolist()
    plan = qgemm.plan(spec, {"a": meta(64, 64), "b": meta(64, 64)})
    for output in plan.config.desc.program.outputs:
        assert partials_shape(plan.config, output, plan.sizes)[-1] == 2
    assert qgemm.compile(plan).ptx.count(".entry") == 3
