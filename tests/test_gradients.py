"""The derived backward pass is the same sequence of products on the CPU as on the GPU."""

import operator
from dataclasses import replace
from functools import partial

import pytest
import torch
from harness import DEVICE, as_tuple, ints, offsets, operands, rand
from training import (
    MODES,
    assert_near,
    gradients,
    is_float,
    launches,
    leaves,
    plan_of,
    product_in,
    random_product,
    saved_tensors,
)

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError, epilogues
from qgemm.frontend.ir.derivatives import RULES
from qgemm.frontend.ir.ops import BITWISE, OPS
from qgemm.reference import run_reference
from qgemm.runtime import dispatch
from qgemm.torch import chain
from qgemm.torch.operators import with_program

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="float64 runs on the CPU alone")
wide = partial(rand, dtype=torch.float64)


def check_against_reference(spec, tensors, names=None):
    expected = gradients(partial(qgemm.reference, spec), leaves(tensors, names))
    assert_near(gradients(partial(qgemm.matmul, spec), leaves(tensors, names)), expected, 1e-9)


def check_numerically(function, tensors, checker=torch.autograd.gradcheck):
    names = [name for name, x in tensors.items() if is_float(x)]

    def of_floats(*floats):
        results = as_tuple(function(tensors | dict(zip(names, floats, strict=True))))
        return tuple(x.masked_fill(x.isinf(), 0) for x in results)  # an empty group's maximum

    assert checker(of_floats, [leaves(tensors)[name] for name in names], fast_mode=True)


@pytest.mark.parametrize("seed", range(4 * len(MODES)))
def test_random_epilogues_in_every_mode(seed):
    spec, tensors = random_product(seed, MODES[seed % len(MODES)])
    check_against_reference(spec, tensors)
    if seed < 2 * len(MODES):
        check_numerically(partial(qgemm.matmul, spec), tensors)


@pytest.mark.parametrize("mode", MODES)
def test_first_and_second_derivatives_of_a_gate(mode):
    fields, tensors = product_in(mode, 6, 8, 7)
    spec = Spec(epilogue=epilogues.swiglu, **fields)
    for checker in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        check_numerically(partial(qgemm.matmul, spec), tensors | {"bias": wide(8)}, checker)


def test_every_operation_on_floats_has_a_derivative():
    on_floats = {name for name, op in OPS.items() if op.result is None and name not in BITWISE}
    assert on_floats <= RULES.keys()


@qgemm.epilogue
def awkward(acc, row: ql.PerRow, power: ql.Scalar, column: ql.PerColumn, table: ql.Table):
    gate, up = ql.split_pairs(acc)
    return (
        (acc * acc + 1) ** power + 2**acc + acc % (3 + row * row) + acc // 2,
        gate * row + table[ql.row_index() - 1],  # row meets two widths
        ql.join_halves(row, power) * column + ql.join_pairs(up, row),
        ql.sum(row * power, axis=1),
        ql.sum(row, axis=0),
        (acc > 0).to(torch.bool),
    )


@qgemm.epilogue
def awkward_halves(acc, row: ql.PerRow, power: ql.Scalar, column: ql.PerColumn, table: ql.Table):
    return ql.join_halves(ql.split_halves(acc)[1], row) * column, table[ql.column_index()] * power


@pytest.mark.parametrize("mode", ["dense", "batched", "m", "masked"])
@pytest.mark.parametrize("epilogue", [awkward, awkward_halves])
def test_values_without_a_width(mode, epilogue):
    fields, tensors = product_in(mode, 6, 8, 7)
    tensors |= {"row": wide(6), "power": wide(1), "column": wide(8), "table": wide(4)}
    check_against_reference(Spec(epilogue=epilogue, **fields), tensors)


def test_a_symmetric_product_has_the_gradient_of_its_mirroring():
    tensors = {"a": wide(2, 5, 3), "b": wide(2, 3, 5), "c": wide(5, 5), "beta": wide(1)}
    check_numerically(partial(qgemm.matmul, Spec(symmetric=True)), tensors)
    x = wide(5, 3).requires_grad_()
    spec = Spec(symmetric=True, epilogue=epilogues.gelu)
    ours = gradients(lambda t: qgemm.matmul(spec, a=t["x"], b=t["x"].T), {"x": x})
    plain = gradients(lambda t: torch.nn.functional.gelu(t["x"] @ t["x"].T), {"x": x})
    assert_near(ours, plain, 1e-9)


def test_ties_go_as_in_torch():
    @qgemm.epilogue
    def kinks(acc, c: ql.Tile):
        return ql.relu(acc), ql.clamp(acc, -1, 2), ql.maximum(acc, c), abs(acc), ql.max(acc, 1)

    def plain(t):
        acc = t["a"] @ t["b"]
        return acc.relu(), acc.clamp(-1, 2), acc.maximum(t["c"]), acc.abs(), acc.amax(1)

    shapes = {"a": (9, 2), "b": (2, 8), "c": (9, 8)}
    tensors = {name: torch.randint(-1, 2, shape).double() for name, shape in shapes.items()}
    ours = gradients(partial(qgemm.matmul, Spec(epilogue=kinks)), leaves(tensors))
    assert_near(ours, gradients(plain, leaves(tensors)), 1e-12)


@pytest.mark.parametrize("mode", ["m", "masked"])
@pytest.mark.parametrize("epilogue", [epilogues.linear, epilogues.gelu])
def test_unowned_rows_and_empty_groups_leave_exact_zeros(mode, epilogue):
    fields, tensors = product_in(mode, 12, 8, 5)
    spec, tensors["bias"] = Spec(epilogue=epilogue, **fields), wide(3, 8)
    unowned = (qgemm.matmul(spec, tensors) == 0).all(-1)
    expected = gradients(partial(qgemm.reference, spec), leaves(tensors))
    tensors["a"][unowned] = torch.nan

    def with_poisoned_gradient(tensors):
        result = qgemm.matmul(spec, tensors)
        result.register_hook(lambda g: g.masked_fill(unowned[..., None], torch.nan))
        return result

    found = gradients(with_poisoned_gradient, leaves(tensors))
    assert_near(found, expected, 1e-9)
    assert not (found["a"][unowned].any() or found["b"][1].any() or found["bias"][1].any())


@pytest.mark.parametrize("mode", MODES)
def test_an_expanded_gradient(mode):
    fields, tensors = product_in(mode, 6, 8, 7)
    for spec in (Spec(**fields), Spec(epilogue=epilogues.silu, **fields)):
        ours, plain = leaves(tensors), leaves(tensors)
        qgemm.matmul(spec, ours).sum().backward()
        qgemm.reference(spec, plain).sum().backward()
        assert_near({x: ours[x].grad for x in "ab"}, {x: plain[x].grad for x in "ab"}, 1e-9)


@pytest.mark.parametrize("sizes", [(0, 8, 4), (4, 0, 4), (4, 8, 0)])
def test_empty_products(sizes):
    tensors = operands(*sizes, dtype=torch.float64) | {"bias": wide(sizes[1])}
    check_against_reference(Spec(epilogue=epilogues.swiglu), tensors)


@qgemm.epilogue
def leaky(acc):
    return ql.where(acc > 0, acc, 0.1 * acc)


@pytest.mark.parametrize(
    ("epilogue", "more", "names", "kept", "products"),
    [
        (epilogues.linear, {}, "a b bias", "a b", 2),
        (epilogues.linear, {}, "b", "a", 1),
        (epilogues.linear, {}, "bias", "", 0),
        (epilogues.relu, {}, "a", "b output", 2),
        (epilogues.swiglu, {}, "a bias", "b bfloat16", 2),
        (epilogues.swiglu, {"keep_preactivation": True}, "b", "a output", 2),
        (leaky, {"bias": None}, "a", "b bool", 2),
        (epilogues.cross_entropy, {"target": ints([3] * 16)}, "a", "a b bias target output", 2),
    ],
)
def test_only_what_is_needed_is_saved_and_computed(epilogue, more, names, kept, products):
    tensors = operands(16, 32, 24) | {"bias": rand(32)} | more
    tensors = leaves({name: x for name, x in tensors.items() if x is not None}, names.split())
    with saved_tensors() as saved:
        results = as_tuple(qgemm.matmul(Spec(epilogue=epilogue), tensors))
    known = {x.data_ptr(): name for name, x in tensors.items() if torch.is_tensor(x)}
    known |= {x.data_ptr(): "output" for x in results}
    assert [known.get(x.data_ptr(), str(x.dtype)[6:]) for x in saved] == kept.split()
    with launches() as calls:
        torch.autograd.backward(results, [torch.ones_like(x) for x in results])
    assert len(calls) == products


@pytest.mark.parametrize("seed", range(len(MODES)))
@pytest.mark.sampled(4)
def test_backward_products_plan_in_bf16_without_copies(seed):
    spec, tensors = random_product(seed, MODES[seed], 48, 128, 64, torch.bfloat16)
    with launches() as calls:
        found = gradients(partial(qgemm.matmul, spec), leaves(tensors))
    assert all(found[name].dtype == tensors[name].dtype for name in found)
    copies = [copy for call in calls for copy in plan_of(call).problem.copies]
    assert [copy for copy in copies if copy.reason != "it is empty"] == []


def test_a_pass_for_one_input_skips_the_others_products():
    tensors = leaves(operands(16, 32, 24))
    result = qgemm.matmul(Spec(), tensors).sum()
    with launches() as calls:
        (d_a,) = torch.autograd.grad(result, tensors["a"], retain_graph=True)
        result.backward(inputs=[tensors["b"]])
    assert [call.results[0].shape for call in calls] == [d_a.shape, tensors["b"].grad.shape]


def test_an_integer_product_has_gradients_for_its_epilogue():
    tensors = {name: torch.randint(-9, 9, (8, 8), dtype=torch.int8) for name in "ab"}
    tensors |= {"alpha": torch.tensor(0.5), "bias": torch.randn(8)}
    ours, plain = (
        gradients(partial(function, Spec(out_dtype=torch.float32)), leaves(tensors))
        for function in (qgemm.matmul, qgemm.reference)
    )
    assert_near(ours, plain, 1e-5)


def test_a_plan_and_a_kernels_spec_are_differentiable():
    spec, tensors = Spec(epilogue=epilogues.gelu), operands(16, 32, 24, dtype=torch.float32)
    plan = qgemm.plan(spec, tensors)
    expected = gradients(partial(qgemm.reference, spec), leaves(tensors))
    for desc in (spec, plan.problem.spec):
        assert_near(
            gradients(partial(qgemm.matmul, desc, plan=plan), leaves(tensors)), expected, 1e-5
        )


@pytest.mark.parametrize(("scale", "dtype"), [("128x128", "e4m3"), ("nvfp4", "e2m1")])
def test_a_frozen_quantised_weight_passes_gradients_on(scale, dtype):
    b, *scales = qgemm.quantize(rand(128, 32), scale, dtype, axis=0)
    spec = Spec(b_scale=scale, b_dtype=dtype if dtype == "e2m1" else None, epilogue=epilogues.silu)
    tensors = {"a": rand(16, 128), "b": b, "bias": rand(32)}
    tensors |= dict(zip(("b_scale", "b_global_scale"), scales, strict=False))
    ours, plain = (
        gradients(partial(function, spec), leaves(tensors, ["a", "bias"]))
        for function in (qgemm.matmul, qgemm.reference)
    )
    assert_near(ours, plain, 1e-2)


def test_what_has_no_gradient_raises():
    @qgemm.epilogue
    def narrowed(acc):
        return acc, *ql.quantize(acc, "1x128", torch.float8_e4m3fn)

    tensors = operands(16, 128, 128)
    kept, _, scales = qgemm.matmul(Spec(epilogue=narrowed), leaves(tensors))
    kept.sum().backward(retain_graph=True)
    with pytest.raises(SpecError, match=r"ql\.quantize in narrowed have no gradient"):
        scales.sum().backward()

    tensors["b"], tensors["b_scale"] = qgemm.quantize(tensors["b"], "mx", "e4m3", axis=0)
    result = qgemm.matmul(Spec(b_scale="mx"), leaves(tensors, ["b_scale"]))
    with pytest.raises(SpecError, match="b_scale requires a gradient"):
        result.sum().backward()

    out = rand(16, 128).requires_grad_()
    with pytest.raises(SpecError, match="a product with out has none"):
        qgemm.matmul(Spec(), operands(16, 128, 8), out=(out,))


def test_torch_func_and_forward_mode_follow_the_reference():
    a, b = wide(4, 3), wide(3, 5)

    def function(a):
        return qgemm.matmul(Spec(), a=a, b=b)

    torch.testing.assert_close(torch.func.jvp(function, (a,), (a,))[1], a @ b)
    gradient = torch.func.grad(lambda a: function(a).sum())(a)
    torch.testing.assert_close(gradient, b.sum(1).expand(4, 3))


@pytest.mark.parametrize("weighted", [False, True])
def test_combine(weighted):
    routing = qgemm.route(ints([[0, 2], [2, -1], [1, 0], [9, 9]]), 3)
    tensors = {"y": wide(8, 5), "weights": wide(4, 2) if weighted else None}
    for checker in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        check_numerically(lambda t: qgemm.combine(t["y"], routing, t["weights"]), tensors, checker)
    tensors["y"][5:] = torch.nan
    found = gradients(lambda t: qgemm.combine(t["y"], routing, t["weights"]), leaves(tensors))
    assert all(gradient.isfinite().all() for gradient in found.values())


def two_products(first, second, shared, fuse):
    def function(tensors):
        early = {name: x for name, x in tensors.items() if not name.startswith("next_")}
        late = {name[5:]: x for name, x in tensors.items() if name.startswith("next_")}
        if fuse:
            return chain(first, early, second, late)
        *others, hidden = as_tuple(qgemm.reference(first, early))
        late |= {name: early[name] for name in shared if name in early}
        return *others, *as_tuple(qgemm.reference(second, late | {"a": hidden}))

    return function


@pytest.mark.parametrize("seed", range(100, 100 + 3 * len(MODES)))
def test_a_chain_of_random_epilogues(seed):
    first, tensors = random_product(seed, MODES[seed % len(MODES)])
    program = first.epilogue.program
    *others, last = program.outputs
    last = replace(last, dtype=None, reduction=None, axis=None)
    first = with_program(first, "first", replace(program, outputs=(*others, last)))
    hidden = as_tuple(qgemm.reference(first, tensors))[-1]
    varlen = None if first.varlen == "k" else first.varlen
    second = Spec(varlen=varlen, epilogue=[epilogues.linear, epilogues.geglu][seed % 2])
    tensors |= {"next_b": wide(*[3] * bool(varlen), hidden.shape[-1], 6), "next_bias": wide(6)}
    shared = ["cu_seqlens", "counts"]
    for names in (None, ["a"], ["bias", "b", "next_b"]):
        ours, plain = (
            gradients(two_products(first, second, shared, fuse), leaves(tensors, names))
            for fuse in (True, False)
        )
        assert_near(ours, plain, 1e-9)


def test_a_chain_whose_fused_kernel_cannot_exist_runs_apart(monkeypatch):
    @qgemm.epilogue
    def quartered(acc):
        gate, up = ql.split_halves(acc, block=32)
        return operator.mul(*ql.split_pairs(ql.tanh(gate) * up))

    tensors = operands(16, 128, 32) | {"next_b": rand(32, 8)}
    ours, plain = (two_products(Spec(epilogue=quartered), Spec(), [], x) for x in (True, False))
    expected = gradients(plain, leaves(tensors, dtype=torch.float64))
    monkeypatch.setattr(
        dispatch, "run_reference", lambda call: plan_of(call) and run_reference(call)
    )
    with launches() as calls:
        assert_near(gradients(ours, leaves(tensors)), expected, 2e-2)
    assert [c.shapes.k for c in calls if c.epilogue.name == "quartered_gradient"] == [8, 0]


def test_a_repeated_call_notices_new_numbers_and_new_needs():
    tensors = operands(4, 8, 3, dtype=torch.float64) | {"c": wide(4, 8)}
    for alpha, beta, names in [
        (2.0, 1.0, "a"),
        (3.0, 0.5, "a"),
        (3.0, 0.5, "bc"),
        (None, 0.0, "a"),
    ]:
        check_against_reference(Spec(), tensors | {"alpha": alpha, "beta": beta}, names)


def test_a_chain_has_second_derivatives_and_may_end_in_a_reduction():
    tensors = {"a": wide(5, 3), "b": wide(3, 8), "next_b": wide(4, 6), "next_bias": wide(6)}
    function = two_products(Spec(epilogue=epilogues.swiglu), Spec(), [], True)
    check_numerically(function, tensors, torch.autograd.gradgradcheck)
    loss = Spec(epilogue=epilogues.cross_entropy)
    function = two_products(Spec(epilogue=epilogues.swiglu), loss, [], True)
    check_numerically(function, tensors | {"next_target": ints([0, 5, 2, 2, -1])})


@pytest.mark.parametrize("bias", [False, True])
def test_a_routed_chain(bias):
    routing = qgemm.route(ints([[0, 2], [2, -1], [3, 0], [9, 9]]), 4)
    first = Spec(varlen="m", gather=True, epilogue=epilogues.geglu)

    def layer(t):
        late = {"b": t["down"], "bias": t["bias"]}
        return chain(first, {"a": t["x"], "b": t["up"]}, Spec(varlen="m"), late, routing=routing)

    tensors = {"x": wide(4, 5), "up": wide(4, 5, 6), "down": wide(4, 3, 5)}
    check_numerically(layer, tensors | {"bias": wide(4, 5) if bias else None})


@pytest.mark.parametrize(
    ("second", "late", "cause"),
    [
        (Spec(), {}, "needs varlen='m'"),
        (Spec(varlen="m"), {"a": rand(4, 8)}, "has a, which comes from the first"),
        (Spec(varlen="m"), {"out": rand(4, 8)}, "has out"),
        (Spec(varlen="m"), {"b": rand(1, 9, 8)}, "need the same K"),
    ],
)
def test_a_bad_chain_launches_nothing(second, late, cause):
    early = leaves(operands(4, 8, 8, b_batch=(1,))) | {"cu_seqlens": offsets([4])}
    with launches() as calls, pytest.raises(SpecError, match=cause):
        chain(Spec(varlen="m"), early, second, {"b": rand(1, 8, 8)} | late)
    assert not calls
