"""Tracing: the IR that an epilogue gives, and what its author is told about mistakes."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import meta

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError, epilogues

OPERANDS = {"a": meta(64, 64), "b": meta(64, 128)}


def plan(function, **arguments):
    return qgemm.plan(Spec(epilogue=qgemm.epilogue(function)), OPERANDS | arguments)


def ops(function, **arguments):
    return [node.op for node in plan(function, **arguments).problem.desc.program.nodes]


def test_printing_shows_the_ir():
    @qgemm.epilogue
    def gate(acc, bias: ql.PerColumn):
        x, y = ql.split_pairs(acc + bias)
        return (x * y).to(torch.float16), ql.sum(x, axis=0)

    assert str(gate).splitlines() == [
        "epilogue gate(acc, bias):",
        "  %0: float[n] = accumulator()",
        "  %1: float[n] = per_column(bias)",
        "  %2: float[n] = add(%0, %1)",
        "  %3: float[n/2] = split_pairs(0, %2)",
        "  %4: float[n/2] = split_pairs(1, %2)",
        "  %5: float[n/2] = mul(%3, %4)",
        "  return %5 as float16, sum(%3, axis=0)",
    ]


@pytest.mark.parametrize("name", epilogues.__all__)
def test_every_built_in_prints(name):
    assert str(getattr(epilogues, name)).startswith(f"epilogue {name}(acc")


def test_dead_and_repeated_work_is_dropped():
    def wasteful(acc, unused: ql.Tile):
        ql.tanh(acc + unused)
        return ql.exp(acc * 2) + ql.exp(2.0 * acc)

    assert ops(wasteful, unused=meta(64, 128)) == ["accumulator", "constant", "mul", "exp", "add"]


def test_helpers_other_epilogues_and_constexpr_branches():
    def twice(function, x):
        return function(function(x))

    def outer(acc, squash: ql.constexpr, bias: "ql.PerColumn | None" = None):
        z = epilogues.linear(acc, bias=bias)
        return twice(ql.tanh, z) if squash else z

    assert ops(outer, squash=True) == ["accumulator", "tanh", "tanh"]
    assert ops(outer, squash=False, bias=meta(128)) == ["accumulator", "per_column", "add"]


def test_a_function_is_traced_once_and_scalars_share_a_kernel():
    traces = []

    @qgemm.epilogue
    def scaled(acc, scale: ql.Scalar = 1.0):
        traces.append(1)
        return acc * scale

    plans = [plan(scaled, scale=value) for value in (0.5, 0.0, None)]
    assert len(traces) == 1
    assert len({p.config for p in (*plans, plan(scaled, scale=3))}) == 1


def test_a_python_beta_of_zero_leaves_c_unread():
    assert ops(epilogues.linear, c=meta(64, 128), beta=0) == ["accumulator"]
    assert "tile" in ops(epilogues.linear, c=meta(64, 128), beta=0.5)


def test_a_tile_takes_the_width_of_what_it_meets():
    def uneven(acc, narrow: ql.Tile, broad: ql.Tile):
        return ql.split_pairs(acc)[0] + narrow, ql.join_pairs(acc, acc) * broad

    assert plan(uneven, narrow=meta(64, 64), broad=meta(64, 256)).stages >= 2
    with pytest.raises(SpecError, match=r"narrow has shape \(64, 128\); it needs \(64, 64\)"):
        plan(uneven, narrow=meta(64, 128), broad=meta(64, 256))


def test_halves_cost_no_copy_and_reductions_store_no_matrix():
    assert plan(epilogues.swiglu, halves=True).problem.copies == ()
    assert (
        plan(
            epilogues.cross_entropy, target=meta(64, dtype=torch.int64)
        ).config.staging.store_buffer_bytes
        == 0
    )


def test_the_planner_counts_the_epilogue():
    def heavy(acc, x: ql.Tile):
        return ql.erf(ql.tanh(acc) * x) + ql.exp(acc)

    light, loaded = plan(lambda acc: acc), plan(heavy, x=meta(64, 128))
    assert loaded.predicted_us > light.predicted_us
    assert "input slots" in loaded.config.region and "input slots" not in light.config.region


MISTAKES = {
    "ql.where": lambda acc: acc if acc > 0 else -acc,
    "ql.maximum": lambda acc: max(acc, 0),
    "torch's exp.*qgemm.language": lambda acc: torch.exp(acc),
    "torch's gelu": lambda acc: F.gelu(acc),
    "math functions.*ql.exp": lambda acc: math.exp(acc),
    "TypeError.*qgemm.language": lambda acc: np.exp(acc),
    "AttributeError.*qgemm.language": lambda acc: acc.relu(),
    "annotated parameter": lambda acc: acc * torch.ones(128),
    "is None": lambda acc: acc + None,
    "ql.split_pairs": lambda acc: acc[:, ::2],
    "widths do not match: n columns against n/2": lambda acc: acc + ql.split_pairs(acc)[0],
    "no tile holds together": lambda acc: ql.split_pairs(acc)[0] + ql.split_halves(acc)[0],
    "can only be returned": lambda acc: acc - ql.max(acc, axis=1),
    "axis is 2": lambda acc: ql.sum(acc, axis=2),
    "block is 7": lambda acc: ql.split_halves(acc, block=7)[0],
    "booleans or integers": lambda acc: acc & 1,
    "torch dtype": lambda acc: acc.to("float16"),
    "'none' or 'tanh'": lambda acc: ql.gelu(acc, approximate="fast"),
}


@pytest.mark.parametrize(("advice", "function"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_mistakes_are_reported_at_their_line(advice, function):
    with pytest.raises(SpecError, match=advice) as raised:
        plan(function)
    assert str(raised.value).startswith(f"{__file__}:{function.__code__.co_firstlineno} ")


def test_mistakes_in_the_signature_and_the_result():
    def clashing(acc, b: ql.Tile): ...
    def needs_bias(acc, bias: ql.PerColumn): ...
    def looks_up(acc, table: ql.Table):
        return table[ql.row_index()] + acc

    for function, arguments, message in [
        (lambda acc, bias: acc, {}, "bias .* needs an annotation"),
        (lambda: 1, {}, "accumulator as its first parameter"),
        (clashing, {}, "b of the epilogue clashing is a name that matmul uses"),
        (needs_bias, {}, "bias is missing"),
        (lambda acc: None, {}, "returns None"),
        (looks_up, {"table": meta(3, 3)}, "one index per dimension"),
        (epilogues.swiglu, {"halves": {}}, "immutable"),
    ]:
        with pytest.raises(SpecError, match=message):
            plan(function, **arguments)
    with pytest.raises(SpecError, match=r"only inside an @qgemm\.epilogue"):
        ql.exp(1.0)


def test_an_epilogue_needs_no_source_file():
    typed = """
import torch, qgemm, qgemm.language as ql
double = qgemm.epilogue(lambda acc: ql.abs(acc) * 2)
one = torch.ones(1, 1, dtype=torch.bfloat16)
print(qgemm.matmul(qgemm.Spec(epilogue=double), a=-one, b=one).item())
"""
    assert subprocess.check_output([sys.executable, "-"], input=typed, text=True) == "2.0\n"
