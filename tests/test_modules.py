import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ints, meta, rand
from plain_layers import compare_layer, qwen3_losses
from torch.nn.functional import ScalingType, SwizzleType
from training import assert_near, gradients, launches, leaves, plan_of, saved_tensors

import qgemm
import qgemm.language as ql
import qgemm.torch as qt
from qgemm import SpecError, epilogues
from qgemm.torch.loss_sweep import sweep

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")
wide = partial(rand, dtype=torch.float64)


@pytest.mark.parametrize(
    ("fp8", "dtype", "tolerance"),
    [(False, torch.float64, 1e-12), (False, torch.bfloat16, 1e-2), (True, torch.bfloat16, 0.09)],
)
@pytest.mark.parametrize("kind", ["Linear", "GatedMLP", "Experts"])
def test_a_module_follows_plain_torch(kind, fp8, dtype, tolerance):
    compare_layer(kind, fp8, dtype, tolerance, tokens=40, hidden=136, inner=72)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("kind", ["GatedMLP", "Experts"])
def test_a_layer_is_six_products_with_no_copy_and_saves_little(kind, fp8):
    options = {"fp8": fp8, "device": "meta", "dtype": torch.bfloat16}
    x, more, rows = meta(4096, 2048).requires_grad_(), (), 4096
    if kind == "Experts":
        layer, rows = qt.Experts(128, 2048, 768, **options), 4096 * 8
        more = meta(4096, 8, dtype=torch.int64), meta(4096, 8).requires_grad_()
    else:
        layer = qt.GatedMLP(2048, 768, lambda x: x * ql.tanh(x), **options)
    with launches() as calls:
        with saved_tensors() as saved:
            y = layer(x, *more)
        found = torch.autograd.grad(y, [x, *layer.parameters()], torch.empty_like(y))
    assert all(gradient.is_contiguous() for gradient in found)
    activations = [t.shape for t in saved if t.dim() == 2 and len(t) >= 4096 and t.shape[1] > 8]
    assert activations == [x.shape, (rows, 2 * 768)]
    assert [call.epilogue.name for call in calls] == ["gate", "linear", "gate_gradient"] + [
        "linear"
    ] * 3
    assert calls[2].shapes.k == 2048
    assert sum(bool(call.spec.a_scale) for call in calls) == 6 * fp8
    assert not any(plan_of(call).problem.copies for call in calls)


def test_the_fused_backward_kernel_compiles_without_spills():
    layer = qt.Experts(128, 2048, 768, device="meta", dtype=torch.bfloat16)
    weights = meta(16384, 8).requires_grad_()
    y = layer(meta(16384, 2048), meta(16384, 8, dtype=torch.int64), weights)
    with launches() as calls:
        y.backward(torch.empty_like(y))
    assert qgemm.compile(plan_of(calls[0])).resources.spill_bytes == 0


def test_an_epilogue_serves_as_the_gate_and_modules_can_be_copied():
    layer, x = qt.GatedMLP(8, 6, epilogues.reglu), torch.randn(8)
    gate, up = layer.gate_up_proj(x).chunk(2)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (layer, copy.deepcopy(layer), torch.load(file, weights_only=False)):
        torch.testing.assert_close(twin(x), layer.down_proj(gate.relu() * up))


def test_layers_take_no_tokens():
    layer, x = qt.Experts(3, 8, 4), torch.zeros(0, 8, requires_grad=True)
    qt.GatedMLP(8, 4)(
        layer(x, torch.zeros(0, 2, dtype=torch.int64), torch.zeros(0, 2))
    ).sum().backward()
    assert x.grad.shape == (0, 8) and not layer.down_proj.grad.any()


def test_weights_load_from_llama_and_from_separate_experts():
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    config = LlamaConfig(hidden_size=32, intermediate_size=12, mlp_bias=True)
    theirs, ours, x = LlamaMLP(config), qt.GatedMLP(32, 12, bias=True), torch.randn(2, 5, 32)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))

    config.mlp_bias = False
    theirs, ours = torch.nn.ModuleList(LlamaMLP(config) for _ in range(3)), qt.Experts(3, 32, 12)
    ours.load_state_dict(theirs.state_dict())
    for expert, mlp in enumerate(theirs):
        torch.testing.assert_close(
            ours(x, torch.full((2, 5, 1), expert), torch.ones(2, 5, 1)), mlp(x)
        )


def test_qwen3_moe_follows_the_originals_loss():
    theirs, ours = qwen3_losses(steps=50)
    assert theirs[-1] < 0.7 * theirs[0]
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=0)  # a near tie may route otherwise
    torch.testing.assert_close(ours[:10], theirs[:10], rtol=1e-5, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("names", [None, ["x"], ["weight"]])
def test_linear_cross_entropy(reduction, names):
    target = torch.randint(13, (3, 700))  # three chunks, the last one short
    target[:, ::5] = -100
    tensors = {"x": wide(3, 700, 6), "weight": wide(13, 6), "bias": wide(13)}

    def ours(t):
        return qt.linear_cross_entropy(t["x"], t["weight"], target, t["bias"], reduction=reduction)

    def plain(t):
        return F.cross_entropy(F.linear(*t.values()).mT, target, reduction=reduction)

    for given in (tensors, leaves(tensors, names)):
        torch.testing.assert_close(ours(given), plain(given))
    assert_near(*(gradients(f, leaves(tensors, names)) for f in (ours, plain)), 1e-10)


@pytest.mark.parametrize(
    ("smoothing", "depths"), [(0.0, [4096, 4096]), (0.1, [4096, 0] * 4)], ids=["odds", "logits"]
)
def test_linear_cross_entropy_takes_three_products_a_chunk_and_copies_nothing(smoothing, depths):
    """The second product of odds is masked, and has no rows unless the first overflowed."""
    target, share = (meta(16384, dtype=dtype) for dtype in (torch.int64, torch.float32))
    with launches() as calls:
        x, weight = meta(16384, 4096), meta(50257, 4096)
        sweep(x, weight, None, target, share, [True, True, False], smoothing)
    assert [call.shapes.k for call in calls] == [*depths, 50257, 4096] * 4
    assert not any(plan_of(call).problem.copies for call in calls[:20] if call.shapes.k)


def test_linear_cross_entropy_at_its_edges():
    x, weight = rand(4, 8).requires_grad_(), rand(5, 8)
    assert qt.linear_cross_entropy(x, weight, ints([0, 1, 5, 2])).isnan()
    for tokens in (4, 0):  # as in torch: no mean, and no gradient
        loss = qt.linear_cross_entropy(x[:tokens], weight, ints([-100] * tokens))
        assert loss.isnan() and not torch.autograd.grad(loss, x)[0].any()
    with pytest.raises(SpecError, match="no second derivative"):
        torch.autograd.grad(qt.linear_cross_entropy(x, weight, ints([0] * 4)), x, create_graph=True)


def test_a_loss_scale_reaches_fp16_gradients_in_time():
    x, weight = rand(2000, 8, dtype=torch.float16), rand(5, 8, dtype=torch.float16, scale=1e-4)
    target = torch.randint(5, (2000,))
    ours = gradients(
        lambda t: 65536 * qt.linear_cross_entropy(t["x"], weight, target), leaves({"x": x})
    )
    exact = leaves({"x": x.double()})
    plain = gradients(lambda t: 65536 * F.cross_entropy(t["x"] @ weight.T.double(), target), exact)
    assert_near(ours, plain, 2e-3)


@pytest.mark.parametrize("shape", [(24, 64), (64, 24), (2, 3, 40, 16)])
def test_newton_schulz(shape):
    x = wide(*shape)
    u, values, v = torch.linalg.svd(x / x.norm(dim=(-2, -1), keepdim=True), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = {"x": u * values[..., None, :] @ v}
    assert_near({"x": qt.newton_schulz(x)}, expected, 1e-10)
    result = qt.newton_schulz(x.float())
    assert result.dtype == torch.float32 and result.is_contiguous()
    assert_near({"x": result}, expected, 0.05)
    assert not qt.newton_schulz(x * 0).any()


@pytest.mark.parametrize(
    "shapes",
    [((48, 16), (3, 16, 8)), ((8, 48), (48, 16)), ((3, 8, 16), (16, 48)), ((3, 8, 16), (3, 16, 8))],
)
def test_grouped_mm_follows_torchs(shapes):
    tensors = {
        "a": rand(*shapes[0], dtype=torch.float32),
        "b": rand(*shapes[1], dtype=torch.float32),
    }
    offs = None if len(shapes[0]) == len(shapes[1]) == 3 else ints([8, 24, 48])
    ours, theirs = (
        lambda t, f=f: f(t["a"], t["b"], offs=offs) for f in (qt.grouped_mm, F.grouped_mm)
    )
    torch.testing.assert_close(ours(tensors), theirs(tensors))
    assert_near(gradients(ours, leaves(tensors)), gradients(theirs, leaves(tensors)), 1e-5)


@pytest.mark.parametrize(
    ("kinds", "recipes"),
    [
        ("tensor tensor", "TensorWise TensorWise"),
        ("channel channel", "RowWise RowWise"),
        ("1x128 128x128", "BlockWise1x128 BlockWise128x128"),
        ("128x128 1x128", "BlockWise128x128 BlockWise1x128"),
    ],
)
def test_scaled_mm_takes_both_of_torchs_forms(kinds, recipes):
    kinds, recipes = kinds.split(), [getattr(ScalingType, name) for name in recipes.split()]
    a, a_scale = qgemm.quantize(rand(256, 384), kinds[0], "e4m3")
    b, b_scale = qgemm.quantize(rand(384, 256), kinds[1], "e4m3", axis=0)
    bias = rand(256)
    exact = qgemm.dequantize(a, a_scale, kinds[0]) @ qgemm.dequantize(b, b_scale, kinds[1], axis=0)
    close = partial(torch.testing.assert_close, expected=exact + bias, rtol=1e-4, atol=1e-3)
    close(qt.scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=torch.float32))
    assert qt.scaled_mm(a, b, scale_a=a_scale, scale_b=b_scale).dtype == a.dtype

    a_scale = F.pad(a_scale, (0, 1)).T if kinds[0] == "128x128" else a_scale
    b_scale = {"128x128": lambda s: F.pad(s, (0, 0, 0, 1)), "1x128": torch.t}.get(
        kinds[1], torch.clone
    )(b_scale)
    close(
        qt.scaled_mm(
            a, b, a_scale, recipes[0], b_scale, recipes[1], bias=bias, output_dtype=torch.float32
        )
    )


def test_scaled_mm_takes_tiled_mx_scales():
    a, a_scale = qgemm.quantize(rand(128, 128), "mx", "e4m3")
    exact = qgemm.dequantize(a, a_scale, "mx")
    tiled = a_scale.view(torch.uint8).view(4, 32, 4).transpose(0, 1).flatten().view(a_scale.dtype)
    recipe, swizzle = ScalingType.BlockWise1x32, SwizzleType.SWIZZLE_32_4_4
    for result in (
        qt.scaled_mm(a, a.T, tiled, recipe, tiled, recipe, swizzle, swizzle),
        qt.scaled_mm(a, a.T, a_scale, recipe, a_scale, recipe),
        qt.scaled_mm(a, a.T, tiled, tiled, out_dtype=torch.bfloat16),
    ):
        assert_near({"y": result}, {"y": exact @ exact.T}, 4e-3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: qt.Linear(8, 4)(torch.ones(3, 7)), r"needs \(\.\.\., 8\)"),
        (lambda: qt.GatedMLP(8, 4, "silu"), "activation is 'silu'"),
        (lambda: qt.GatedMLP(8, 4, F.silu)(torch.ones(3, 8)), "use qgemm.language"),
        (lambda: qt.Experts(2, 8, 4)(torch.ones(3, 8), ints([[0]] * 3), torch.ones(3, 2)), "top_k"),
        (lambda: qt.linear_cross_entropy(rand(3, 8), rand(5, 8), rand(3)), "target is torch.bf"),
        (lambda: qt.linear_cross_entropy(rand(3, 8), rand(8, 5), ints([0] * 3)), "classes, width"),
        (lambda: qt.newton_schulz(rand(8)), "needs float matrices"),
        (lambda: qt.grouped_mm(rand(8, 8), rand(2, 8, 8)), "offs is needed"),
    ],
)
def test_bad_input_is_named_before_any_launch(call, cause):
    with launches() as calls, pytest.raises(SpecError, match=cause):
        call()
    assert not calls
