import pytest
import torch
from harness import DEVICE, assert_close, ints, offsets, rand, run
from scaled import E4M3, E5M2

import qgemm
import qgemm.language as ql
from qgemm import Spec, dequantize, quantize

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]

KINDS = [
    ("tensor", E5M2),
    ("channel", torch.int8),
    ("1x128", E4M3),
    ("128x128", E4M3),
    ("mx", E5M2),
    ("mx", "e2m3"),
    ("mx", "e3m2"),
    ("nvfp4", torch.float4_e2m1fn_x2),
]


def same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.element_size() == 1:
        actual, expected = actual.view(torch.uint8), expected.view(torch.uint8)
    assert torch.equal(actual.cpu(), expected.cpu())


def on_cpu(options):
    return {
        name: value.cpu() if torch.is_tensor(value) else value for name, value in options.items()
    }


@pytest.mark.runtime
@pytest.mark.parametrize("how", ["rows", "columns", "ragged"])
@pytest.mark.parametrize(("kind", "dtype"), KINDS, ids=str)
def test_the_gpu_gives_the_bits_of_the_cpu(kind, dtype, how):
    x = rand(2, 300, 328) * 2.0 ** torch.randint(-9, 9, (2, 300, 1), device=DEVICE)
    x[0, :128, :128] = 0
    axis, ragged, gather = -1 if how == "rows" else -2, {}, {}
    if how == "ragged":
        x, ragged = x[1].bfloat16(), {"cu_seqlens": offsets([1, 0, 150, 7, 130], 3)}
        gather = {"index": torch.randint(-1, 300, (296,), device=DEVICE)}
    results = quantize(x, kind, dtype, axis, **ragged, **gather)
    expected = quantize(x.cpu(), kind, dtype, axis, **on_cpu(ragged | gather))
    for actual, wanted in zip(results, expected, strict=True):
        same_bits(actual, wanted)
    options = ragged | {"global_scale": results[2] if kind == "nvfp4" else None}
    restored = dequantize(*results[:2], kind, dtype, axis, **options)
    same_bits(restored, dequantize(*expected[:2], kind, dtype, axis, **on_cpu(options)))


@pytest.mark.runtime
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("kind", "dtype"), [("1x128", E4M3), ("mx", E5M2), ("channel", "int8")])
def test_scales_at_the_ends_of_fp32_divide_exactly(kind, dtype, axis):
    """Each row has its own size, from subnormal to nearly infinite, and ties abound."""
    exponents = torch.arange(-150, 122, device=DEVICE)[:, None]
    x = (
        torch.randint(-56, 57, (272, 256), device=DEVICE) * 1.37 * 2.0 ** exponents.double()
    ).float()
    x[:, 1] = -0.0
    x = x if axis == -1 else x.mT.contiguous()
    for actual, wanted in zip(*(quantize(y, kind, dtype, axis) for y in (x, x.cpu())), strict=True):
        same_bits(actual, wanted)


@pytest.mark.runtime
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("kind", "dtype"), [("mx", "e2m3"), ("nvfp4", "e2m1")])
def test_blocked_scales_have_the_bits_of_the_cpu_in_their_padding_too(kind, dtype, axis):
    x = rand(2, 300, 328)
    torch.full((1 << 18,), 255, dtype=torch.uint8, device=DEVICE)  # what the results may reuse
    both = (quantize(y, kind, dtype, axis, scale_layout="blocked") for y in (x, x.cpu()))
    for actual, wanted in zip(*both, strict=True):
        same_bits(actual, wanted)


def small_integers(*shape):
    """Their sums are exact, so the kernel and the reference quantise the same values."""
    return torch.randint(-3, 4, shape, device=DEVICE).bfloat16()


@pytest.mark.parametrize("mode", ["batched", "m", "masked"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("kind", "dtype", "layout"),
    [
        ("1x128", E4M3, "plain"),
        ("mx", "e2m3", "plain"),
        ("nvfp4", "e2m1", "plain"),
        ("nvfp4", "e2m1", "blocked"),
    ],
    ids=str,
)
def test_quantising_in_the_epilogue(kind, dtype, layout, axis, mode):
    @qgemm.epilogue
    def gate(acc, gain: ql.Tile, whole: ql.Scalar):
        first, second = ql.split_halves(acc) if mode == "m" else ql.split_pairs(acc)
        options = {"global_scale": whole} if kind == "nvfp4" else {}
        options["scale_layout"] = layout
        return acc, ql.quantize(first * second * gain, kind, dtype, axis, **options)

    leading, width = () if mode == "m" else (3,), 256 if mode == "m" else 204
    tensors = {
        "a": small_integers(*leading, 300, 40),
        "b": small_integers(3, 40, 2 * width),
        "whole": 0.75,
    }
    tensors["gain"] = rand(*leading, 300, width, dtype=torch.float32)
    if mode != "batched":
        tensors |= (
            {"cu_seqlens": offsets([131, 0, 150], 5)}
            if mode == "m"
            else {"counts": ints([0, 300, 77])}
        )
    spec = Spec(varlen=None if mode == "batched" else mode, epilogue=gate)
    acc, values, scales = run(spec, tensors, max_sms=4)
    expected = qgemm.reference(spec, on_cpu(tensors))
    same_bits(acc, expected[0])
    same_bits(scales, expected[2])
    assert values.shape == expected[1].shape and values.stride(axis - 2) == 1
    differing = values.view(torch.uint8).cpu() != expected[1].view(torch.uint8)
    assert differing.sum() <= 2  # a quotient within two units of a tie may round the other way


def test_an_fp8_expert_layer_needs_no_pass_between_its_products():
    @qgemm.epilogue
    def swiglu(acc):
        gate, up = ql.split_pairs(acc)
        return ql.quantize(ql.silu(gate) * up, "1x128", E4M3)

    routing = qgemm.route(torch.randint(4, (200, 2), device=DEVICE), 4)
    scaled = {"a_scale": "1x128", "b_scale": "128x128"}
    x, x_scale = quantize(rand(200, 256), "1x128", E4M3)
    groups = {"cu_seqlens": routing.cu_seqlens}
    (w1, s1), (w2, s2) = (
        quantize(rand(4, 256, n, scale=1 / 16), "128x128", E4M3, -2) for n in (512, 256)
    )
    up = {"a": x, "a_scale": x_scale, "b": w1, "b_scale": s1, "a_index": routing.a_index} | groups
    y, y_scale = run(Spec(varlen="m", gather=True, epilogue=swiglu, **scaled), up)
    exact = qgemm.reference(
        Spec(varlen="m", gather=True, epilogue=qgemm.epilogues.swiglu, **scaled), up
    ).float()
    assert (dequantize(y, y_scale, "1x128") - exact).norm() < 0.04 * exact.norm()
    down = {"a": y, "a_scale": y_scale, "b": w2, "b_scale": s2} | groups
    spec = Spec(varlen="m", **scaled)
    assert_close(
        run(spec, down), qgemm.reference(spec, down | {"out": torch.empty(400, 256, device=DEVICE)})
    )
