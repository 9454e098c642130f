"""Narrow formats, quantising, and the reference on scaled operands."""

import math
from itertools import pairwise

import pytest
import torch
from harness import DEVICE, assert_close, ints, meta, rand
from scaled import (
    BLOCKS,
    E4M3,
    E5M2,
    FORMATS,
    MAGNITUDES,
    MODES,
    is_legal,
    is_microscaled,
    pack_bits,
    scaled_product,
    table,
)

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError, dequantize, quantize

ONE = torch.ones((), device=DEVICE)


@pytest.mark.parametrize("element", MAGNITUDES)
def test_every_code_has_its_specified_value(element):
    values = table(element).float()[None]
    packed = pack_bits(torch.arange(values.numel(), device=DEVICE)[None], element)
    decoded = dequantize(packed, ONE, "tensor", element)
    assert torch.equal(decoded, values) and torch.equal(decoded.signbit(), values.signbit())
    assert torch.equal(quantize(values, "tensor", element)[0], packed)


def test_every_mx_scale_has_its_specified_value():
    scales = torch.arange(256, device=DEVICE).to(torch.uint8)[:, None]
    decoded = dequantize(torch.ones(256, 1, device=DEVICE).to(E4M3), scales, "mx")[:, 0]
    assert decoded[:255].tolist() == [2.0 ** (byte - 127) for byte in range(255)]
    assert decoded[255].isnan()


@pytest.mark.parametrize("element", MAGNITUDES)
def test_ties_go_to_even_codes_and_the_rest_to_the_nearest(element):
    grid = table(element)[: len(MAGNITUDES[element])].float()
    middles, lower = (grid[1:] + grid[:-1]) / 2, torch.arange(len(grid) - 1, device=DEVICE)
    for values, codes in [
        (middles, lower + lower % 2),
        (middles * 0.999, lower),
        (middles * 1.001, lower + 1),
    ]:
        packed, scale = quantize(torch.cat([values, grid[-1:]])[None], "tensor", element)
        assert scale == 1
        assert torch.equal(dequantize(packed, scale, "tensor", element)[0, :-1], grid[codes])


def test_mx_rounds_its_scale_up_or_follows_the_ocp_rule_and_saturates():
    x = torch.tensor([[6.0], [6.5], [7.9], [8.0], [0.0], [math.inf]], device=DEVICE).expand(-1, 32)
    up, floor = (quantize(x, "mx", "e2m1", rounding=rounding) for rounding in ("ceil", "floor"))
    assert up[1].view(torch.uint8)[:, 0].tolist() == [127, 128, 128, 128, 0, 255]
    assert floor[1].view(torch.uint8)[:, 0].tolist() == [127, 127, 127, 128, 0, 255]
    assert dequantize(*floor, "mx", "e2m1")[:5, 0].tolist() == [6, 6, 6, 8, 0]


KINDS = [
    ("tensor", E5M2, 0.08),
    ("channel", torch.int8, 0.012),
    ("1x128", E4M3, 0.04),
    ("128x128", E4M3, 0.04),
    ("mx", E4M3, 0.04),
    ("mx", "e2m3", 0.04),
    ("mx", "e3m2", 0.08),
    ("mx", torch.float4_e2m1fn_x2, 0.15),
    ("nvfp4", "e2m1", 0.12),
]


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("kind", "dtype", "error"), KINDS, ids=str)
def test_round_trips(kind, dtype, error, axis):
    x = rand(2, 260, 300)
    x[0, :128, :128] = 0
    values, scales, *whole = quantize(x, kind, dtype, axis)
    assert values.stride(axis) == 1 and len(whole) == (kind == "nvfp4")
    restored = dequantize(values, scales, kind, dtype, axis, global_scale=next(iter(whole), None))
    assert restored.dtype == torch.float32 and not restored[0, :128, :128].any()
    assert 0 < (restored - x).norm() / x.float().norm() < error
    assert quantize(meta(2, 260, 300), kind, dtype, axis)[1].shape == scales.shape
    assert quantize(x[:, :0], kind, dtype, axis)[0].numel() == 0


@pytest.mark.parametrize("kind", ["1x128", "128x128", "mx"])
def test_blocks_restart_at_each_group_of_a_ragged_k(kind):
    x, bounds, block = rand(500, 140), [3, 10, 10, 290, 400], BLOCKS[kind][1]
    index, cu_seqlens = torch.randint(500, (420,), device=DEVICE), ints(bounds)
    values, scales = quantize(x, kind, E4M3, 0, cu_seqlens=cu_seqlens, index=index)
    assert values.shape == (420, 140) and len(scales) == 420 // block + 4
    restored = dequantize(values, scales, kind, axis=0, cu_seqlens=cu_seqlens)
    for group, (start, end) in enumerate(pairwise(bounds)):
        alone = quantize(x[index[start:end]], kind, E4M3, 0)
        first = start // block + group
        assert torch.equal(scales[first : first + len(alone[1])].float(), alone[1].float())
        assert torch.equal(restored[start:end], dequantize(*alone, kind, axis=0))
    assert not restored[:3].any() and not restored[400:].any()


CASES = [
    (formats, mode, blocked)
    for formats in FORMATS
    for mode in MODES
    for blocked in [False, True][: 1 + is_microscaled(formats)]
    if is_legal(formats, mode)
]


@pytest.mark.parametrize(("formats", "mode", "blocked"), CASES)
@pytest.mark.sampled(30)
def test_the_reference_against_independently_decoded_operands(formats, mode, blocked):
    fields, tensors, plain, decoded = scaled_product(formats, mode, n=136, blocked=blocked)
    spec = Spec(**fields, out_dtype=torch.float32)
    assert_close(qgemm.reference(spec, tensors), qgemm.reference(Spec(**plain), decoded))
    plan = qgemm.plan(spec, tensors)
    assert qgemm.Plan.from_json(plan.to_json()) == plan and plan.smem_bytes <= 232_448


def test_default_output_types_and_exact_int8():
    a = torch.full((2, 5001), 127, dtype=torch.int8)
    exact = qgemm.matmul(Spec(), a=a, b=a.T, alpha=2)
    assert exact.dtype == torch.int32 and exact[0, 0] == 2 * 5001 * 127**2
    scaled = qgemm.matmul(Spec(a_scale="tensor"), a=a, b=a.T, a_scale=torch.ones(1))
    assert (
        scaled.dtype == qgemm.matmul(Spec(), a=a.to(E4M3), b=a.T.to(E5M2)).dtype == torch.bfloat16
    )


FP8 = {"a": meta(200, 300, dtype=E4M3), "b": meta(130, 300, dtype=E4M3).mT}
BYTES = {"a": meta(8, 32, dtype=torch.uint8), "b": meta(64, 8, dtype=E4M3)}


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"a_scale": "1x128"}, FP8, r"a_scale is missing.*shape \(200, 3\) and dtype float32"),
        ({"b_scale": "128x128"}, FP8 | {"b_scale": meta(2, 3).float()}, r"need shape \(3, 2\)"),
        ({"b_scale": "channel"}, FP8 | {"b_scale": meta(1, 130)}, "dtype float32"),
        ({"a_scale": "mx"}, FP8 | {"a_scale": meta(200, 10).float()}, "float8_e8m0fnu or uint8"),
        ({"a_scale": "tensor"}, FP8 | {"a_scale": meta(2).float()}, "1 element"),
        ({"a_scale": "mx", "scale_layout": "blocked"}, FP8, "3072 elements"),
        ({"a_scale": "nvfp4"}, FP8, "needs e2m1"),
        ({}, FP8 | {"a_scale": meta(1).float()}, "'a_scale' is not used"),
        ({}, FP8 | {"b": meta(300, 8)}, "two narrow floats"),
        ({}, BYTES, "uint8 with a_dtype"),
        ({"a_dtype": "e2m3"}, BYTES, "multiple of 3 bytes"),
        ({"b_dtype": "e2m1"}, FP8, "needs uint8"),
    ],
)
def test_bad_scales_and_formats(fields, tensors, message):
    with pytest.raises(SpecError, match=message):
        qgemm.matmul(Spec(**fields), tensors)


def test_bad_quantising():
    x = rand(4, 7)
    for call, message in [
        (lambda: quantize(x, "row", E4M3), "scale is 'row'"),
        (lambda: quantize(x, "mx", torch.int8), "dtype is torch.int8"),
        (lambda: quantize(x, "mx", "e2m1"), "7 elements along K"),
        (lambda: quantize(x, "1x128", E4M3, rounding="floor"), "rounding"),
        (lambda: quantize(x, "mx", E4M3, axis=2), "axis is 2"),
        (lambda: dequantize(x.to(E4M3), x.float(), "channel"), r"need shape \(4, 1\)"),
    ]:
        with pytest.raises(SpecError, match=message):
            call()


def test_explain_shows_the_arithmetic_and_its_copies():
    def explained(spec=None, **tensors):
        return qgemm.plan(spec or Spec(), tensors).explain()

    assert "TF32" in explained(a=meta(64, 64).float(), b=meta(64, 64).float())
    assert "copy of b" in explained(a=meta(64, 64, dtype=E4M3), b=meta(64, 64, dtype=E4M3))
    weight = {
        "b": meta(64, 32, dtype=torch.float4_e2m1fn_x2).mT,
        "b_scale": meta(2, 64, dtype=torch.uint8),
    }
    text = explained(Spec(b_scale="mx"), a=meta(64, 64), **weight)
    assert "b dequantised in the kernel" in text and "widener" in text and "copy" not in text


@pytest.mark.parametrize("axis", [0, 1])
def test_an_epilogue_quantises_as_quantize_does(axis):
    a, b, cu_seqlens = rand(200, 32), rand(2, 32, 96), ints([0, 77, 190])
    tensors = {"a": a, "b": b, "cu_seqlens": cu_seqlens}
    narrowing = qgemm.epilogue(lambda acc: (acc, ql.quantize(acc, "mx", "e2m1", axis)))
    spec = Spec(varlen="m", epilogue=narrowing, out_dtype=torch.float32)
    acc, *results = qgemm.reference(spec, tensors)
    expected = quantize(acc, "mx", "e2m1", axis, cu_seqlens=None if axis else cu_seqlens)
    for actual, wanted in zip(results, expected, strict=True):
        assert torch.equal(actual.view(torch.uint8), wanted.view(torch.uint8))
    plan = qgemm.plan(spec, tensors)
    assert qgemm.Plan.from_json(plan.to_json()) == plan and "quantize(%0" in str(narrowing)
