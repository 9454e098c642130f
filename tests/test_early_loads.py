"""`constant_b` reaches a launch exactly when qgemm has not itself just written `b`."""

import pickle
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from harness import meta

import qgemm
import qgemm.language as ql
from qgemm import Spec
from qgemm.cli import main
from qgemm.frontend.call import check_call
from qgemm.lowering.problem import build_problem
from qgemm.planner.plan import adapt
from qgemm.runtime import dispatch, launch
from qgemm.torch import chain
from qgemm.torch.products import product

CONSTANT = Spec(constant_b=True)


@pytest.fixture
def promised(monkeypatch):
    """The flag of each product that runs on real tensors."""
    flags, real = [], dispatch.run_reference

    def run_reference(call):
        flags.append(call.spec.constant_b)
        return real(call)

    monkeypatch.setattr(dispatch, "run_reference", run_reference)
    return flags


@pytest.fixture
def x():
    return torch.randn(8, 128)


@pytest.fixture
def w():
    return torch.randn(128, 128)


def test_a_copy_of_b_is_waited_for_and_one_of_a_is_no_matter():
    def early(a, b):
        return qgemm.plan(CONSTANT, {"a": a, "b": b}).sizes.constant_b

    assert early(meta(8, 64), meta(64, 64)) and early(meta(8, 65)[:, 1:], meta(64, 64))
    assert not early(meta(8, 64), meta(64, 63))


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("rows", [8, 9])
def test_the_call_makes_the_promise_and_not_the_plan(planned, rows):
    plan = qgemm.plan(Spec(constant_b=planned), {"a": meta(8, 64), "b": meta(64, 64)})
    for kept in (plan, qgemm.Plan.from_json(plan.to_json()), pickle.loads(pickle.dumps(plan))):
        assert kept.sizes.constant_b == planned
        call = check_call(Spec(constant_b=not planned), {"a": meta(rows, 64), "b": meta(64, 64)})
        adapted = adapt(kept, build_problem(call, "sm90")[0])
        assert adapted.sizes.constant_b != planned and adapted.config == plan.config


def test_a_clone_for_an_overlapping_out_is_waited_for(monkeypatch):
    launcher, b = Mock(), torch.zeros(64, 64, dtype=torch.bfloat16)
    monkeypatch.setattr(launch, "launcher_for", lambda config: launcher)
    monkeypatch.setattr(launch, "current_device", lambda: None)
    monkeypatch.setattr(launch, "current_stream", lambda index: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda index: torch.no_grad())
    tensors = {"a": b.clone(), "b": b, "out": b.clone()}
    call, plan = check_call(CONSTANT, tensors), qgemm.plan(CONSTANT, tensors, split_k=1)
    prepared = launch.Launch(plan, call, build_problem(call, "sm90")[1])
    for out in (tensors["out"], b, tensors["out"]):
        prepared(tensors | {"out": out})
    place = plan.sizes._fields.index("constant_b")
    assert [each.args[1][place] for each in launcher.call_args_list] == [1, 0, 1]


def test_views_keep_it(promised, x, w):
    qgemm.matmul(pickle.loads(pickle.dumps(CONSTANT)), a=x[0], b=w[0])
    qgemm.matmul(CONSTANT, a=x, b=torch.nn.Parameter(w).T)
    assert promised == [True, True]


def test_a_cast_or_quantised_b_is_waited_for(promised, x, w):
    with torch.autocast("cpu", torch.bfloat16):
        qgemm.matmul(CONSTANT, a=x, b=w)
        qgemm.matmul(CONSTANT, a=x, b=w.bfloat16())
        chain(CONSTANT, {"a": x, "b": w.bfloat16()}, CONSTANT, {"b": w})
    assert promised == [False, True, True, False]
    promised.clear()
    product(CONSTANT, {"a": x, "b": w}, fp8=True)
    product(CONSTANT, {"a": x.requires_grad_(), "b": w}, fp8=True).sum().backward()
    assert promised == [False] * 3


@qgemm.epilogue
def row_maxima(acc):
    return ql.max(acc, axis=1), ql.logsumexp(acc, axis=1)


def test_no_backward_product_has_it(promised, x, w):
    last = replace(CONSTANT, epilogue=row_maxima)
    results = chain(CONSTANT, {"a": x.requires_grad_(), "b": w.requires_grad_()}, last, {"b": w})
    assert promised == [True, True]
    sum(results).sum().backward()
    assert len(promised) > 6 and not any(promised[2:])


def test_a_mode_keeps_it_unless_torch_resolves_b(promised, x, w):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        qgemm.matmul(CONSTANT, a=x, b=w)
        qgemm.matmul(CONSTANT, a=x, b=torch.complex(w, w).conj().imag)
    assert promised == [True, False]


class Layers(torch.nn.Module):
    def __init__(self, w):
        super().__init__()
        self.weight = torch.nn.Parameter(w)
        self.register_buffer("frozen", w.clone())

    def forward(self, x):
        for b in (self.weight.T, self.frozen[:], self.frozen * 2, self.weight.T.contiguous()):
            x = qgemm.matmul(CONSTANT, a=x, b=b)
        return x


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_graph_keeps_it_for_its_inputs_alone(promised, x, w, how, grad):
    with torch.set_grad_enabled(grad):
        if how == "compile":
            traced = torch.compile(Layers(w), backend="aot_eager", fullgraph=True)
        else:
            traced = torch.export.export(Layers(w), (x,)).module()
        promised.clear()
        traced(x)
    assert promised == [True, True, False, False]


def test_the_command_line_has_it(capsys):
    main(["plan", "--m", "8", "--n", "64", "--k", "64", "--constant-b", "--json"])
    assert qgemm.Plan.from_json(capsys.readouterr().out).sizes.constant_b


def test_a_redistributed_b_is_waited_for(promised, x, w):
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        for of_a, of_b in ((Replicate(), Shard(1)), (Shard(0), Shard(1)), (Shard(1), Shard(0))):
            a, b = DTensor.from_local(x, mesh, [of_a]), DTensor.from_local(w, mesh, [of_b])
            qgemm.matmul(CONSTANT, a=a, b=b)
    finally:
        torch.distributed.destroy_process_group()
    assert promised == [True, False, True]
