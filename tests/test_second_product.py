"""`a2 @ b2`: its meaning, its gradients, its plans and its kernels' resources."""

from functools import partial

import pytest
import torch
from harness import DEVICE, assert_close, meta, operands, rand
from scaled import scaled_product
from second_products import with_second
from training import MODES, assert_near, gradients, launches, leaves, product_in

import qgemm
import qgemm.language as ql
import qgemm.torch as qt
from qgemm import PlanError, Spec, SpecError, epilogues

DOUBLE, FP8 = torch.float64, torch.float8_e4m3fn


@qgemm.epilogue
def squashed(acc, c: ql.Tile | None = None):
    return ql.tanh(acc if c is None else acc + c)


def as_a_tile(spec, tensors):
    """The same product, with torch's `a2 @ b2` as an argument of the epilogue."""
    tensors = dict(tensors)
    a2, b2 = tensors.pop("a2").double(), tensors.pop("b2").double()
    if spec.varlen == "m" and b2.dim() == 3:
        rows = torch.arange(len(a2), device=DEVICE)
        group = torch.searchsorted(tensors["cu_seqlens"][1:-1].long(), rows, right=True)
        return qgemm.reference(spec, tensors | {"c": (a2[:, None] @ b2[group])[:, 0]})
    return qgemm.reference(spec, tensors | {"c": a2 @ b2})


@pytest.mark.skipif(DEVICE == "cuda", reason="kernels take no float64")
@pytest.mark.parametrize("shared", [False, True], ids=["own b2", "shared b2"])
@pytest.mark.parametrize("mode", MODES)
def test_it_and_its_gradients_follow_torch(mode, shared):
    fields, tensors = product_in(mode, 7, 16, 8)
    spec = Spec(epilogue=squashed, **fields)
    tensors = with_second(spec, tensors, 3, DOUBLE, shared)
    torch.testing.assert_close(qgemm.matmul(spec, tensors), as_a_tile(spec, tensors))
    for names in (None, ["a2"], ["b2"]):
        ours, plain = (
            gradients(partial(f, spec), leaves(tensors, names)) for f in (qgemm.matmul, as_a_tile)
        )
        assert_near(ours, plain, 1e-12)


@pytest.mark.parametrize("formats", ["fp8 channel", "fp8 tensor", "fp8 blocks", "nvfp4"])
def test_scales_leave_it_alone(formats):
    fields, tensors, plain, decoded = scaled_product(formats, "m")
    spec = Spec(out_dtype=torch.float32, **fields)
    tensors = with_second(spec, tensors)
    second = {name: tensors[name] for name in ("a2", "b2")}
    assert_close(qgemm.matmul(spec, tensors), as_a_tile(Spec(**plain), decoded | second), 25)
    ours, wanted = (
        gradients(f, leaves(t, list(second)))
        for f, t in [
            (partial(qgemm.matmul, spec), tensors),
            (partial(as_a_tile, Spec(**plain)), decoded | second),
        ]
    )
    assert_near(ours, wanted, 1e-2)


def test_a_backward_pass_that_repeats_the_product_repeats_both():
    @qgemm.epilogue
    def pooled(acc, c: ql.Tile | None = None):
        return ql.logsumexp(acc if c is None else acc + c, axis=1)

    spec = Spec(epilogue=pooled)
    tensors = with_second(spec, operands(9, 16, 8))
    ours, plain = (gradients(partial(f, spec), leaves(tensors)) for f in (qgemm.matmul, as_a_tile))
    assert_near(ours, plain, 1e-2)


def test_a_chain_takes_one_in_each_product():
    first = Spec(epilogue=epilogues.swiglu)
    tensors = with_second(first, operands(9, 32, 8))
    late = with_second(Spec(), operands(9, 8, 16), rank=4)
    tensors |= {f"late {name}": late[name] for name in ("b", "a2", "b2")}

    def run(fused, t):
        early = {name: x for name, x in t.items() if name in late}
        rest = {name[5:]: x for name, x in t.items() if name not in late}
        if fused:
            return qt.chain(first, early, Spec(), rest)
        return qgemm.reference(Spec(), rest | {"a": qgemm.reference(first, early)})

    assert_near(*(gradients(partial(run, fused), leaves(tensors)) for fused in (1, 0)), 2e-2)


def test_it_compiles_for_any_token_count_and_obeys_autocast():
    def lora(t):
        with torch.autocast(DEVICE, torch.bfloat16):
            return qgemm.matmul(Spec(), a=t["a"], b=t["b"], a2=t["a"] @ t["down"], b2=t["up"])

    def plain(t):
        return t["a"] @ t["b"] + t["a"] @ t["down"] @ t["up"]

    torch.compiler.reset()
    fast = torch.compile(lora, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        tensors = operands(tokens, 16, 24) | {"down": rand(24, 4), "up": rand(4, 16)}
        ours, wanted = (gradients(f, leaves(tensors, dtype=torch.float32)) for f in (fast, plain))
        assert_near(ours, wanted, 1e-2)


def test_vectors_lack_the_same_axes_in_both_products():
    t = with_second(Spec(), operands(5, 16, 8))
    whole = qgemm.matmul(Spec(), t).double()
    assert_close(qgemm.matmul(Spec(), t | {"a": t["a"][2], "a2": t["a2"][2]}), whole[2], 2)
    assert_close(qgemm.matmul(Spec(), t | {"b": t["b"][:, 3], "b2": t["b2"][:, 3]}), whole[:, 3], 2)


def test_a_functions_own_parameter_keeps_its_meaning():
    @qgemm.epilogue
    def biased(acc, b2: ql.PerColumn):
        return acc + b2

    spec, tensors = Spec(epilogue=biased), operands(5, 16, 8)
    bias = rand(16)
    found = qgemm.matmul(spec, tensors, b2=bias)
    assert torch.equal(found, qgemm.matmul(Spec(), tensors, bias=bias))
    assert not qgemm.plan(spec, tensors | {"b2": bias}).problem.desc.has_second_product
    with pytest.raises(SpecError, match="biased has a parameter named b2"):
        qgemm.matmul(spec, tensors, a2=rand(5, 4), b2=bias)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b2": None}, "b2 is missing"),
        ({"a2": 1.0}, "a2 is a float"),
        ({"a2": meta(8)}, r"a2 has shape \(8,\); it needs \(5, r\)"),
        ({"a2": meta(2, 5, 8)}, r"it needs \(5, r\)"),
        ({"b2": meta(4, 16)}, r"b2 has shape \(4, 16\); it needs \(8, 16\)"),
        ({"a2": meta(5, 8, dtype=torch.float16)}, "the same 16-bit dtype"),
        ({"a2": meta(5, 8).float(), "b2": meta(8, 16).float()}, "the same 16-bit dtype"),
        ({"a": meta(5, 32).char(), "b": meta(32, 16).char()}, "cannot be combined with int8"),
    ],
)
def test_bad_tensors_are_named(change, message):
    tensors = {"a": meta(5, 32), "b": meta(32, 16), "a2": meta(5, 8), "b2": meta(8, 16)}
    with pytest.raises(SpecError, match=message):
        qgemm.matmul(Spec(), tensors | change)


def large(m=8192, rank=16, dtype=torch.bfloat16, groups=()):
    tensors = {"a": meta(m, 4096, dtype=dtype), "b": meta(*groups, 4096, 4096, dtype=dtype).mT}
    return tensors | {"a2": meta(m, rank), "b2": meta(*groups, 4096, rank).mT}


def test_one_kernel_serves_every_rank_and_layout():
    plan = qgemm.plan(Spec(), large(), "h100")
    for tensors, copied in [
        (large(rank=8), []),
        (large(rank=6), ["a2", "b2"]),
        (large() | {"b2": meta(16, 4096)}, ["b2"]),
        (large() | {"a2": meta(8192, 18)[:, 2:]}, ["a2"]),
    ]:
        other = qgemm.plan(Spec(), tensors, "h100")
        assert other.config == plan.config
        assert [copy.name for copy in other.problem.copies] == copied


def test_a_stored_plan_keeps_it_and_serves_no_other_product():
    tensors = with_second(Spec(), operands(8, 16, 8))
    plan = qgemm.plan(Spec(), tensors)
    stored = qgemm.Plan.from_json(plan.to_json())
    assert stored.config == plan.config and "a2 @ b2" in stored.explain()
    assert torch.equal(qgemm.matmul(Spec(), tensors, plan=stored), qgemm.matmul(Spec(), tensors))
    with pytest.raises(PlanError, match="its a2 dtype is bfloat16"):
        qgemm.matmul(Spec(), a=tensors["a"], b=tensors["b"], plan=stored)


def test_a_batch_of_single_rows_is_one_tall_product():
    tensors = large(32)
    tensors |= {name: tensors[name][:, None] for name in ("a", "a2")}
    problem = qgemm.plan(Spec(), tensors, "h100").problem
    assert (problem.m, problem.batches, problem.copies) == (32, 1, ())


@pytest.mark.parametrize(
    ("target", "scaled"), [("h100", False), ("b200", True), ("rtx5090", False)]
)
@pytest.mark.sampled(1)
def test_its_kernels_do_not_spill(target, scaled):
    spec, tensors = Spec(), large()
    if scaled:
        spec = Spec(varlen="m", a_scale="channel", b_scale="channel")
        tensors = large(dtype=FP8, groups=(8,)) | {"offs": meta(8, dtype=torch.int32)}
        tensors |= {"a_scale": meta(8192, 1).float(), "b_scale": meta(8, 1, 4096).float()}
    kernel = qgemm.compile(qgemm.plan(spec, tensors, target))
    assert kernel.resources.spill_bytes == 0
    assert "mma.sync.aligned.m16n8k16" in kernel.ptx and "prefetch.global" in kernel.ptx


def plain_lora(spec, t):
    b = t["b"].dequantize().mT if isinstance(t["b"], qgemm.PackedWeight) else t["b"]
    adapter = 0.5 * t["a"].double() @ t["down"].double().T @ t["up"].double().T
    return qgemm.reference(spec, {"a": t["a"].double(), "b": b.double(), "c": adapter})


def our_lora(spec, t):
    return qt.lora(spec, {"a": t["a"], "b": t["b"]}, t["down"], t["up"], 0.5)


@pytest.mark.parametrize("way", ["dense", "packed", "compiled", "frozen input"])
def test_lora_adds_the_adapters_gradient_in_the_inputs_kernel(way):
    spec, tensors = Spec(epilogue=squashed), operands(5, 16, 128, a_batch=(2,))
    tensors |= {"down": rand(4, 128, scale=0.1).float(), "up": rand(16, 4).float()}
    if way == "packed":
        tensors["b"] = qgemm.PackedWeight.quantize(tensors["b"].T, "int4", 32)
    ours, names = partial(our_lora, spec), ["down", "up", *["a", "b"] * (way != "frozen input")]
    if way == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with launches() as calls:
        found = gradients(ours, leaves(tensors, names))
    assert_near(found, gradients(partial(plain_lora, spec), leaves(tensors, names)), 2e-2)
    assert sum(bool(call.second) for call in calls) == {"packed": 5, "frozen input": 1}.get(way, 2)


@pytest.mark.skipif(DEVICE == "cuda", reason="kernels take no float64")
def test_lora_has_a_second_derivative():
    shapes = {"a": (3, 4), "b": (4, 2), "down": (2, 4), "up": (2, 2)}
    inputs = [rand(*shape, dtype=DOUBLE).requires_grad_() for shape in shapes.values()]

    def function(*given):
        return our_lora(Spec(epilogue=squashed), dict(zip(shapes, given, strict=True)))

    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_lora_names_what_it_cannot_take():
    tensors, down, up = operands(5, 16, 8), rand(4, 8), rand(16, 4)
    with pytest.raises(SpecError, match=r"down has shape \(8, 4\); it needs .* \(4, 8\)"):
        qt.lora(Spec(), tensors, down.T, up)
    with pytest.raises(SpecError, match="lora cannot be combined with gather=True"):
        qt.lora(Spec(gather=True), tensors, down, up)
