"""Arguments that cannot be meant, and those that only look odd."""

import copy
import pickle
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError, epilogues
from qgemm.cli.epilogue import read_arguments
from qgemm.testing.template import ProductTemplate, Sizes, meta_tensors

ONES = {"a": torch.ones(4, 1), "b": torch.ones(1, 16)}
ROTARY = ONES | {"cos": torch.ones(4, 4), "sin": torch.zeros(4, 4), "head_dim": 8}


@qgemm.epilogue
def calls_rotary(acc, cos: ql.Table, sin: ql.Table, head_dim: ql.constexpr):
    return 2 * epilogues.rotary(acc, cos, sin, head_dim)


def tables(*shape):
    return {"cos": torch.ones(shape), "sin": torch.ones(shape)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (tables(4, 3), "needs 4 columns"),
        (tables(3, 4), "needs all 4 rows"),
        ({"sin": torch.ones(5, 4)}, "they need the same"),
        ({"b": torch.ones(1, 12)}, "whole heads"),
        *[({"head_dim": x}, "head_dim is") for x in (7, 0, -8, 8.0, True)],
    ],
)
def test_rotary_refuses_what_would_not_rotate(changes, cause):
    spec = Spec(epilogue=epilogues.rotary)
    stored = qgemm.Plan.from_json(qgemm.plan(spec, ROTARY).to_json())
    for each in (spec, Spec(epilogue=calls_rotary), stored.problem.spec):
        assert qgemm.matmul(each, ROTARY).all()
        with pytest.raises(SpecError, match=cause):
            qgemm.matmul(each, ROTARY | changes)


def test_a_template_has_tables_that_rotary_takes():
    template = ProductTemplate.of(epilogue=epilogues.rotary)
    arguments = read_arguments(["head_dim=256"], template)
    template = ProductTemplate.of(epilogue=epilogues.rotary, arguments=arguments)
    assert qgemm.matmul(template.spec, meta_tensors(template, Sizes(300, 512, 64))).shape == (
        300,
        512,
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [("halves", "false"), ("keep_preactivation", "no"), ("limit", -1.0), ("limit", torch.nan)],
)
def test_built_ins_refuse_constants_that_cannot_be_meant(name, value):
    with pytest.raises(SpecError, match=f"{name} is"):
        qgemm.matmul(Spec(epilogue=epilogues.clamped_swiglu), ONES | {name: value})


@qgemm.epilogue
def worded(acc, on: ql.constexpr, mode: ql.constexpr = "tanh", limit: ql.constexpr = 1.0):
    return acc


def read(epilogue, text):
    texts = ["on"] * (epilogue is worded) + [text]
    return read_arguments(texts, ProductTemplate.of(epilogue=epilogue))[text.partition("=")[0]]


def test_words_on_the_command_line():
    for word in ("false", "False", "FALSE", "no", "off", "0"):
        assert read(epilogues.swiglu, f"halves={word}") is False
    assert read(epilogues.swiglu, "halves=true") is True
    assert read(worded, "on=false") is False
    assert read(worded, "mode=none") == "none"
    assert read(worded, "limit=inf") == torch.inf
    for text in ("halves=flase", "halves=", "halves:fp32", "limit=seven", "limit", "bias:fp32=1"):
        with pytest.raises(SpecError, match="--arg"):
            read(epilogues.clamped_swiglu, text)


@pytest.mark.parametrize("number", [np.float32(3), np.int64(3), np.True_, Fraction(3)])
def test_numpy_scalars(number):
    @qgemm.epilogue
    def scaled(acc, s: ql.Scalar = number):
        return acc * s * number**1

    spec, expected = Spec(epilogue=scaled), float(number) ** 2
    for tensors in (ONES, ONES | {"s": number}):
        plan = qgemm.Plan.from_json(qgemm.plan(spec, tensors).to_json())
        assert (qgemm.matmul(plan.problem.spec, tensors, plan=plan) == expected).all()
        a = ONES["a"].clone().requires_grad_()
        qgemm.matmul(spec, tensors | {"a": a}).sum().backward()
        assert (a.grad == 16 * expected).all()


def test_numpy_integers():
    @qgemm.epilogue
    def mixed(acc, shift: ql.Scalar):
        x, y = ql.split_halves(acc, block=np.int64(16))
        return ql.sum(x + y + (ql.column_index() << shift), axis=np.int32(1))

    with FlopCounterMode(display=False):  # as an operator
        assert (qgemm.matmul(Spec(epilogue=mixed), ONES, shift=np.int64(1)) == 72).all()
    pins = {"tile": np.array([128, 64]), "cluster": (np.int64(1), 1), "stages": np.int32(3)}
    plan = qgemm.Plan.from_json(qgemm.plan(Spec(), ONES, **pins).to_json())
    assert (plan.tile[:2], plan.stages) == ((128, 64), 3)
    assert qgemm.matmul(Spec(epilogue=epilogues.rotary), ROTARY | {"head_dim": np.int64(8)}).all()
    assert qgemm.route(torch.tensor([[1]]), np.int64(2)).cu_seqlens.tolist() == [0, 0, 1]


def shifted(acc, shift: ql.Scalar = 1.0):
    return acc + shift


@pytest.mark.parametrize("function", [shifted, partial(shifted, shift=1.0), calls_rotary])
def test_a_spec_pickles_however_its_epilogue_was_made(function):
    spec = Spec(epilogue=qgemm.epilogue(function))
    tensors = ROTARY if function is calls_rotary else ONES
    assert copy.deepcopy(spec) == spec
    for each in (spec, Spec(epilogue=qgemm.epilogue(function))):
        assert (qgemm.matmul(pickle.loads(pickle.dumps(each)), tensors) == 2).all()
    assert pickle.loads(pickle.dumps(Spec(epilogue=qgemm.epilogue(shifted)))).epilogue.keys
