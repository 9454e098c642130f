"""Specs, and the checks on a call's tensors."""

import copy
import dataclasses
import pickle

import pytest
import torch
from harness import meta

import qgemm
from qgemm import Spec, SpecError, epilogues


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def index(*values):
    return torch.tensor(values, dtype=torch.int32)


DENSE = {"a": zeros(4, 8), "b": zeros(8, 6)}
GROUPED = {"a": zeros(4, 8), "b": zeros(2, 8, 6), "cu_seqlens": index(0, 1, 4)}
MASKED = {"a": zeros(2, 4, 8), "b": zeros(2, 8, 6), "counts": index(1, 4)}


def test_a_spec_is_frozen_hashable_and_keyword_only():
    assert len({Spec(), Spec(), Spec(gather=True)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        Spec().gather = True
    with pytest.raises(TypeError):
        Spec("row")


@pytest.mark.parametrize("epilogue", [epilogues.linear, epilogues.swiglu], ids=repr)
def test_a_spec_survives_copying_and_pickling(epilogue):
    spec = Spec(epilogue=epilogue, out_dtype=torch.float32)
    assert copy.deepcopy(spec) == pickle.loads(pickle.dumps(spec)) == spec


def test_errors_are_value_errors():
    for error in (SpecError, qgemm.PlanError):
        assert issubclass(error, qgemm.Error) and issubclass(error, ValueError)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a_layout": "column"}, "a_layout is 'column'.*'col'"),
        ({"out_dtype": "bf16"}, "out_dtype is 'bf16'"),
        ({"varlen": ["m"]}, "varlen is"),
        ({"gather": "yes"}, "gather is 'yes'"),
        ({"epilogue": lambda acc: acc}, "@qgemm.epilogue"),
        ({"gather": True, "varlen": "masked"}, "gather=True cannot"),
        ({"scatter": True, "varlen": "masked"}, "scatter=True cannot"),
        ({"scatter": True, "varlen": "k"}, "scatter=True cannot"),
        ({"symmetric": True, "varlen": "m"}, "symmetric=True cannot"),
        ({"symmetric": True, "varlen": "masked"}, "symmetric=True cannot"),
        ({"symmetric": True, "scatter": True}, "symmetric=True cannot"),
        ({"gather": True, "varlen": "k", "a_scale": "mx"}, "blocks along K"),
        ({"gather": True, "varlen": "k", "a_dtype": "e2m1"}, "packed"),
        ({"scale_layout": "blocked"}, "'mx' or 'nvfp4'"),
    ],
)
def test_bad_specs(fields, message):
    with pytest.raises(SpecError, match=message):
        Spec(**fields)


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({}, {"a": DENSE["a"]}, "b is missing"),
        ({}, DENSE | {"bais": zeros(6)}, "'bais' is an unknown key.*did you mean 'bias'"),
        ({}, DENSE | {"a_index": index(0)}, "'a_index' is not used by this spec"),
        ({}, DENSE | {"a": [[1.0]]}, "a is a list"),
        ({}, DENSE | {"a": zeros()}, r"a has shape \(\)"),
        ({}, DENSE | {"a": zeros(4, 8).to_sparse()}, "a is sparse"),
        ({}, DENSE | {"b": zeros(7, 6)}, "same K, but give 8 and 7"),
        ({}, DENSE | {"b": zeros(8, 6, dtype=torch.float16)}, "bfloat16 and b has float16"),
        ({}, DENSE | {"a": zeros(4, 8, dtype=torch.int16)}, "a has dtype torch.int16"),
        ({}, DENSE | {"b": meta(8, 6)}, "b is on meta"),
        ({}, {"a": zeros(2, 4, 8), "b": zeros(3, 8, 6)}, "need to broadcast"),
        ({"b_layout": "col"}, DENSE, r"b has strides \(6, 1\), but b_layout='col'"),
        ({}, DENSE | {"bias": zeros(5)}, r"bias has shape \(5,\); it needs \(6,\)"),
        ({}, DENSE | {"bias": 1.0}, "bias is a float"),
        ({}, DENSE | {"c": zeros(2, 4, 6)}, r"c has shape \(2, 4, 6\); it needs \(4, 6\)"),
        ({}, DENSE | {"alpha": zeros(2)}, "one element"),
        ({}, DENSE | {"alpha": "2"}, "alpha is a str"),
        ({}, DENSE | {"out": zeros(6, 4)}, r"out\[0\] has shape \(6, 4\); it needs \(4, 6\)"),
        ({}, DENSE | {"out": (zeros(4, 6),) * 2}, "out holds 2"),
        ({}, DENSE | {"out": zeros(1, 6).expand(4, 6)}, "share memory"),
        ({"out_dtype": torch.float32}, DENSE | {"out": zeros(4, 6)}, "needs torch.float32"),
        ({}, DENSE | {"batch_order": index(0, 1)}, r"batch_order has shape \(2,\)"),
        ({"symmetric": True}, DENSE, "square result, but a and b give 4 x 6"),
        (
            {"symmetric": True, "epilogue": epilogues.swiglu},
            {"a": zeros(4, 4), "b": zeros(4, 4)},
            "element-wise",
        ),
        ({"epilogue": epilogues.swiglu}, DENSE | {"b": zeros(8, 7)}, "n = 7.*multiple of 2"),
        ({"varlen": "m"}, DENSE, r"cu_seqlens \(or offs\) is missing"),
        ({"varlen": "m"}, GROUPED | {"offs": index(1, 4)}, "both cu_seqlens and offs"),
        ({"varlen": "m"}, GROUPED | {"cu_seqlens": index(1, 4)}, r"needs \(3,\) for 2 groups"),
        ({"varlen": "m"}, GROUPED | {"cu_seqlens": zeros(3)}, "int32 or int64"),
        (
            {"varlen": "m"},
            GROUPED | {"cu_seqlens": index(0, 1, 4).to("meta")},
            "cu_seqlens is on meta",
        ),
        ({"varlen": "m"}, GROUPED | {"b": zeros(8, 6)}, r"needs \(g, k, n\)"),
        ({"varlen": "masked"}, MASKED | {"a": zeros(3, 4, 8)}, "2 groups"),
        ({"varlen": "masked"}, MASKED | {"expected_rows": -1}, "expected_rows is -1"),
        ({"gather": True}, DENSE, "a_index is missing"),
        ({"scatter": True}, DENSE | {"out_index": index(0, 1, 2, 3)}, "out is missing"),
        ({"scatter": True}, DENSE | {"out_index": index(0), "out": zeros(9, 6)}, r"needs \(4,\)"),
    ],
)
def test_bad_calls(fields, tensors, message):
    for function in (qgemm.matmul, qgemm.reference, qgemm.plan):
        with pytest.raises(SpecError, match=message):
            function(Spec(**fields), tensors)


def test_bad_call_forms():
    with pytest.raises(SpecError, match="spec is a Tensor"):
        qgemm.matmul(*DENSE.values())
    with pytest.raises(SpecError, match="a was given twice"):
        qgemm.matmul(Spec(), DENSE, a=DENSE["a"])
    with pytest.raises(qgemm.PlanError, match="plan is a str"):
        qgemm.matmul(Spec(), DENSE, plan="fast")
    with pytest.raises(SpecError, match="a requires a gradient"):
        qgemm.matmul(Spec(), DENSE | {"a": zeros(4, 8).requires_grad_(), "out": zeros(4, 6)})


def test_a_refused_call_leaves_out_alone():
    out = torch.ones(4, 6)
    with pytest.raises(SpecError):
        qgemm.matmul(Spec(), DENSE | {"out": out, "bias": zeros(5)})
    assert (out == 1).all()


def test_none_means_absent():
    assert qgemm.matmul(Spec(), **DENSE, bias=None, out=None, cu_seqlens=None).shape == (4, 6)


def test_meta_tensors_give_shapes():
    spec = Spec(varlen="m", gather=True, epilogue=epilogues.swiglu, out_layout="col")
    tensors = {"a": meta(9, 8), "b": meta(3, 8, 6), "keep_preactivation": True}
    tensors |= {"offs": meta(3, dtype=torch.int64), "a_index": meta(20, dtype=torch.int32)}
    results = [(t.shape, t.stride(), t.is_meta) for t in qgemm.matmul(spec, tensors)]
    assert results == [((20, 6), (1, 20), True), ((20, 3), (1, 20), True)]


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        (
            {"varlen": "m"},
            GROUPED | {"cu_seqlens": index(0, 3, 2)},
            r"cu_seqlens\[2\] is 2.*decrease",
        ),
        ({"varlen": "m"}, GROUPED | {"cu_seqlens": index(-1, 3, 4)}, r"cu_seqlens\[0\] is -1"),
        ({"varlen": "m"}, GROUPED | {"cu_seqlens": index(0, 3, 1 - 2)}, r"cu_seqlens\[2\] is -1"),
        ({"varlen": "m"}, {**GROUPED, "cu_seqlens": None, "offs": index(1, 5)}, r"offs\[1\] is 5"),
        (
            {"varlen": "m"},
            GROUPED | {"batch_order": index(1, 1)},
            r"batch_order\[1\] is 1.*distinct",
        ),
        ({"varlen": "masked"}, MASKED | {"counts": index(5, 9)}, r"counts\[0\] is 5"),
        ({"gather": True}, DENSE | {"a_index": index(-1, 3, 4)}, r"a_index\[2\] is 4"),
        (
            {"scatter": True},
            DENSE | {"out_index": index(-1, 2, -1, 2), "out": zeros(9, 6)},
            r"out_index\[3\] is 2",
        ),
    ],
)
def test_checking_names_the_first_bad_entry(fields, tensors, message, monkeypatch):
    qgemm.matmul(Spec(**fields), tensors)
    monkeypatch.setenv("QGEMM_CHECK", "1")
    with pytest.raises(SpecError, match=message):
        qgemm.matmul(Spec(**fields), tensors)
