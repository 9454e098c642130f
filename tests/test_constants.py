"""A constexpr is known by its value, and by all the state that it reaches."""

import dataclasses
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError
from qgemm.runtime.dispatch import fingerprint

ONES = {"a": torch.ones(1, 1), "b": torch.ones(1, 1)}
FACTOR = 2.0


@qgemm.epilogue
def applying(acc, fn: ql.constexpr):
    return fn(acc)


@qgemm.epilogue
def dividing(acc, by: ql.constexpr):
    return acc / by


APPLYING = Spec(epilogue=applying)


def times(factor):
    return lambda x: x * factor


class Config:
    def __init__(self, factor=2.0):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


class Slotted:
    __slots__ = ("factor",)

    def __call__(self, x):
        return x * self.factor


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    factors: list

    def __call__(self, x):
        return x * float(self.factors[0])


def changing(kind):
    """A function that doubles, and one that makes it triple."""
    config, slotted, space, factor = Config(), Slotted(), SimpleNamespace(factor=2.0), 2.0
    slotted.factor, globals()["FACTOR"] = 2.0, 2.0
    held = {"list": [2.0], "array": np.full(1, 2.0), "tensor": torch.full((1,), 2.0)}.get(kind)

    class Shared:
        factor = 2.0

        def __call__(self, x):
            return x * self.factor

    def change():
        nonlocal factor
        config.factor = slotted.factor = space.factor = Shared.factor = factor = 3.0
        globals()["FACTOR"] = 3.0
        if held is not None:
            held[0] = 3.0

    functions = {
        "object": config,
        "slots": slotted,
        "class attribute": Shared(),
        "bound method": config.__call__,
        "partial": partial(lambda space, x: x * space.factor, space),
        "closure": lambda x: x * factor,
        "global": lambda x: x * FACTOR,
    }
    return functions.get(kind, Frozen(held)), change


KINDS = ["object", "slots", "class attribute", "bound method", "partial", "closure", "global"]
EVERY_KIND = [*KINDS, "list", "array", "tensor"]


def launch_key(spec, tensors):
    return tuple(fingerprint(spec, tensors.items(), []))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_change_of_state_is_seen(kind):
    fn, change = changing(kind)
    a = torch.ones(1, 1, requires_grad=True)
    tensors = ONES | {"fn": fn}
    plan, key = qgemm.plan(APPLYING, tensors), launch_key(APPLYING, tensors)
    stored = qgemm.Plan.from_json(plan.to_json())
    assert qgemm.matmul(stored.problem.spec, tensors, plan=stored) == 2
    assert torch.autograd.grad(qgemm.matmul(APPLYING, tensors | {"a": a}), a)[0] == 2
    assert launch_key(APPLYING, tensors) == key
    change()
    assert launch_key(APPLYING, tensors) != key
    assert qgemm.matmul(APPLYING, tensors) == 3
    assert torch.autograd.grad(qgemm.matmul(APPLYING, tensors | {"a": a}), a)[0] == 3
    for spec in (APPLYING, stored.problem.spec):  # the second is what a Kernel passes
        with pytest.raises(qgemm.Error, match="plan was made for"):
            qgemm.matmul(spec, tensors, plan=stored)


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_of_state_is_seen_by_a_compiled_function(kind):
    torch.compiler.reset()
    fn, change = changing(kind)
    whole = kind != "partial"  # Dynamo cannot make a constant of one that holds an object
    product = torch.compile(
        lambda x: qgemm.matmul(APPLYING, a=x, b=x, fn=fn), backend="aot_eager", fullgraph=whole
    )
    assert product(ONES["a"]) == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert product(ONES["a"]) == 2
    change()
    assert product(ONES["a"]) == 3


@pytest.mark.parametrize("made", ["method", "closure", "partial", "attribute", "global"])
def test_a_function_made_while_compiling_follows_its_object(made):
    torch.compiler.reset()
    config = Config()

    @torch.compile(backend="aot_eager")
    def product(x):
        factor = config.factor if made == "attribute" else None
        fn = {
            "method": config.__call__,
            "closure": lambda x: x * config.factor,
            "partial": partial(Config.__call__, config),
            "global": lambda x: x * FACTOR,
            "attribute": lambda x: x * factor,
        }[made]
        return qgemm.matmul(APPLYING, a=x, b=x, fn=fn)

    for config.factor in (2.0, 3.0, 4.0):
        globals()["FACTOR"] = config.factor
        assert product(ONES["a"]) == config.factor


def test_objects_in_a_tuple_compile_whole():
    torch.compiler.reset()

    @qgemm.epilogue
    def composing(acc, fns: ql.constexpr):
        return fns[0](fns[1](acc))

    spec, first = Spec(epilogue=composing), Config(2.0)
    product = torch.compile(
        lambda fn: qgemm.matmul(spec, ONES, fns=(first, fn)), backend="aot_eager", fullgraph=True
    )
    assert [product(fn) for fn in (Config(3.0), Config(4.0), times(5))] == [6, 8, 10]
    first.factor = 1.0
    assert product(first) == 1


@pytest.mark.parametrize("kind", ["object", "bound method", "closure", "global", "list"])
@pytest.mark.sampled(2)
def test_a_change_that_the_compiled_function_makes_is_seen(kind):
    torch.compiler.reset()
    config, factor, held, globals()["FACTOR"] = Config(), 2.0, [2.0], 2.0
    fn = {
        "object": config,
        "bound method": config.__call__,
        "closure": lambda x: x * factor,
        "global": lambda x: x * FACTOR,
        "list": Frozen(held),
    }[kind]

    @torch.compile(backend="aot_eager")
    def product(x):
        nonlocal factor
        global FACTOR
        before = qgemm.matmul(APPLYING, a=x, b=x, fn=fn)
        config.factor = factor = FACTOR = held[0] = held[0] + 1
        return before, qgemm.matmul(APPLYING, a=x, b=x, fn=fn)

    assert [product(ONES["a"]) for _ in range(2)] == [(2, 3), (3, 4)]


def test_a_change_to_something_else_keeps_the_graph_whole():
    torch.compiler.reset()
    config, other = Config(), Config()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def product(x):
        other.factor = 3.0
        return [qgemm.matmul(APPLYING, a=x, b=x, fn=fn) for fn in (config, lambda x: x * 4)]

    assert product(ONES["a"]) == [2, 4]


def test_a_default_that_changes_is_seen():
    torch.compiler.reset()
    config = Config()

    @qgemm.epilogue
    def configured(acc, fn: ql.constexpr = config):
        return fn(acc)

    spec = Spec(epilogue=configured)
    product = torch.compile(lambda: qgemm.matmul(spec, ONES), backend="aot_eager", fullgraph=True)
    key = launch_key(spec, ONES)
    assert qgemm.matmul(spec, ONES) == product() == 2
    config.factor = 3.0
    assert launch_key(spec, ONES) != key
    assert qgemm.matmul(spec, ONES) == product() == 3


@pytest.mark.parametrize(
    ("epilogue", "planned", "other"),
    [
        (applying, times(2), times(3)),
        (applying, lambda x: x + 2, lambda x: x * 2),
        (applying, Config(2).__call__, Config(3).__call__),
        (applying, partial(ql.minimum, 2), partial(ql.minimum, 3)),
        (dividing, 0.0, -0.0),
        (dividing, 0, -0.0),
        (dividing, False, 0.0),
        (dividing, 1, True),
        (dividing, np.float32(0), np.float32(-0.0)),
    ],
)
def test_a_plans_spec_tells_namesakes_apart(epilogue, planned, other):
    spec, (name,) = Spec(epilogue=epilogue), epilogue.keys
    plan = qgemm.Plan.from_json(qgemm.plan(spec, ONES | {name: planned}).to_json())
    expected = qgemm.matmul(spec, ONES | {name: planned})
    assert qgemm.matmul(plan.problem.spec, ONES | {name: planned}, plan=plan) == expected
    with pytest.raises(SpecError, match="plan was made for"):
        qgemm.matmul(plan.problem.spec, ONES | {name: other}, plan=plan)


def test_a_compiled_function_tells_zeros_apart():
    torch.compiler.reset()
    spec = Spec(epilogue=dividing)
    product = torch.compile(lambda by: qgemm.matmul(spec, ONES, by=by), backend="aot_eager")
    assert [product(by).item() for by in (0.0, -0.0)] == [torch.inf, -torch.inf]
    torch.compiler.reset()
    assert [product(by).item() for by in (1.0, 2.0, 0.0)] == [1, 0.5, torch.inf]
    with pytest.raises(Exception, match="dynamic=False"):
        product(-0.0)


def test_a_stored_plan_knows_its_function_in_another_process():
    script = """
import qgemm, test_constants as t
fns = t.times(2), t.Config(2), t.Config({"x", "y", "z"}).__eq__
print(qgemm.plan(t.APPLYING, t.ONES | {"fn": lambda x: fns[0](fns[1](x))}).to_json())
"""
    folder = Path(__file__).parent
    script = f"import sys; sys.path.append({str(folder)!r})" + script
    texts = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert json.loads(texts[0]) == json.loads(texts[1])


def test_a_plan_that_recorded_only_a_name_still_runs():
    spec = qgemm.plan(APPLYING, ONES | {"fn": times(2)}).problem.spec
    named = dataclasses.replace(spec.epilogue, fixed=(("fn", "times.<locals>.<lambda>"),))
    assert qgemm.matmul(dataclasses.replace(spec, epilogue=named), ONES, fn=times(2)) == 2


def test_too_much_state_is_refused():
    with pytest.raises(SpecError, match="fn reaches more than"):
        qgemm.matmul(APPLYING, ONES, fn=Frozen([2.0] * 50_000))
