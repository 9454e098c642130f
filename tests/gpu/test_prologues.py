"""Prologues through shared memory, and on Hopper in registers. The data make every sum exact."""

import pytest
import torch
from harness import DEVICE, ints, offsets, run
from prologues import integers, normalised, positional, two_bit

import qgemm
import qgemm.language as ql
from qgemm import Spec

pytestmark = pytest.mark.gpu

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
UPRIGHT = {"swap_ab": False, "max_sms": 4}


def exact(spec, tensors, **pins):
    spec = Spec(**vars(spec) | {"out_dtype": FP32})
    expected = qgemm.reference(spec, tensors)
    moved = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in tensors.items()}
    torch.testing.assert_close(run(spec, moved, **pins).cpu(), expected, rtol=0, atol=0)


def codes(*leading, n, k, bits=4):
    return torch.randint(0, 256, (*leading, n, k * bits // 8), dtype=torch.uint8).mT


def steps(*shape, dtype=BF16):
    return (2.0 ** integers(*shape)).to(dtype)


def around(*leading, rows, columns):
    blocks = integers(*leading, -(-rows // 3), -(-columns // 5))
    return {"tile": integers(rows, columns), "blocks": blocks}


@qgemm.prologue
def symmetric(codes, scale: ql.Blocks(128, 1)):
    return (codes - 8) * scale


@qgemm.prologue
def asymmetric(codes, scale: ql.Blocks(32, 1), zero: ql.Blocks(96, 1)):
    return (codes - zero) * scale


@qgemm.prologue
def divided(codes, scale: ql.Blocks(8, 1), factor: ql.PerRow):
    """It is infinite past K."""
    return (codes + 1) / scale * (factor + 1)


@pytest.mark.parametrize(
    ("name", "dtype"), [("a", BF16), ("b", FP32), ("b", FP16), ("a", E4M3), ("b", torch.int8)]
)
def test_every_argument_and_position(name, dtype):
    m, n, k = 150, 136, 203
    other = FP16 if dtype == FP16 else BF16
    tensors = {"a": integers(2, m, k, dtype=other), "b": integers(k, n, dtype=other)}
    tensors[name] = tensors[name].to(dtype)
    rows, columns = tensors[name].shape[-2:]
    tensors |= around(2, rows=rows, columns=columns)
    exact(Spec(**{f"{name}_prologue": positional}), tensors, **UPRIGHT)


def test_both_operands_share_an_argument():
    @qgemm.prologue
    def by_rows(x, gain: ql.PerRow, shift: ql.Scalar):
        return x * gain - shift

    tensors = {"a": integers(200, 136), "b": integers(136, 72), "shift": 2}
    tensors |= {"gain": integers(136), "factor": integers(200)}
    exact(Spec(a_prologue=normalised, b_prologue=by_rows), tensors, **UPRIGHT)


def test_gathered_rows_in_and_out_of_range():
    sizes, index = [130, 0, 7, 64], torch.randint(-3, 53, (201,))
    tensors = {"a": integers(50, 100), "b": integers(4, 100, 72), "a_index": index}
    tensors |= {"cu_seqlens": offsets(sizes).cpu(), "gain": integers(4, 100)}
    spec = Spec(varlen="m", gather=True, a_prologue=normalised)
    exact(spec, tensors | {"factor": integers(201)}, **UPRIGHT)


@pytest.mark.parametrize("name", "ab")
def test_ragged_k(name):
    tensors = {"a": integers(72, 310), "b": integers(310, 136)}
    rows, columns = tensors[name].shape
    tensors |= around(rows=rows, columns=columns) | {"cu_seqlens": ints([3, 70, 70, 301]).cpu()}
    exact(Spec(varlen="k", **{f"{name}_prologue": positional}), tensors, **UPRIGHT)


@pytest.mark.parametrize(
    ("kind", "element"),
    [("128x128", E4M3), ("nvfp4", "e2m1"), ("mx", "e2m3"), ("tensor", E4M3), ("channel", E4M3)],
    ids=str,
)
def test_scales_apply_first(kind, element):
    values, scales = qgemm.quantize(torch.randn(136, 288), kind, element)[:2]
    spec = Spec(
        b_dtype=element if isinstance(element, str) else None,
        b_scale=kind,
        b_prologue=qgemm.prologue(lambda x: ql.floor(4 * x) + 1),
    )
    scales = scales.mT if scales.dim() == 2 else scales
    exact(spec, {"a": integers(70, 288), "b": values.mT, "b_scale": scales}, **UPRIGHT)


@pytest.mark.parametrize("pins", [UPRIGHT, {"tile": (16, 128)}, {"tile": (128, 256)}], ids=str)
@pytest.mark.parametrize(("element", "bits"), [("u2", 2), ("u4", 4), ("u4_fragments", 4)])
def test_a_table_of_levels(element, bits, pins):
    n, k = 264, 608
    tensors = {"a": integers(70, k), "b": codes(n=n, k=k, bits=bits)}
    tensors |= {"scale": steps(10, n), "levels": integers(2**bits, low=-9, high=9, dtype=FP32)}
    pins = {"swap_ab": True} | pins if element != "u2" or pins.get("tile") != (128, 256) else {}
    exact(Spec(b_dtype=element, b_prologue=two_bit), tensors, **pins)


@pytest.mark.own_backend
@pytest.mark.parametrize(
    ("element", "a", "scale", "zero", "pins"),
    [
        ("u4_fragments", BF16, BF16, torch.int8, {"tile": (8, 64), "cluster_k": 4}),
        ("u4_fragments", BF16, FP16, torch.uint8, {"tile": (64, 256), "split_k": 3}),
        ("u4_fragments", FP16, FP16, torch.uint8, {"tile": (16, 128)}),
        ("u4_fragments", BF16, FP16, torch.int8, UPRIGHT),
        ("u4", FP16, FP16, torch.uint8, UPRIGHT),
        ("u4", FP16, FP32, torch.int8, {"tile": (32, 128)}),
        ("u4", BF16, FP32, torch.int8, {"tile": (128, 128), "cluster": (2, 1)}),
    ],
    ids=str,
)
def test_zero_points(element, a, scale, zero, pins):
    n, k = 264, 608
    tensors = {"a": integers(70, k, dtype=a), "b": codes(n=n, k=k)}
    tensors["scale"] = (integers(19, n, low=1, high=3, dtype=FP32) * 1257 / 1024).to(scale)
    tensors["zero"] = integers(7, n, low=0, high=17, dtype=zero)
    exact(Spec(b_dtype=element, b_prologue=asymmetric), tensors, **{"swap_ab": True} | pins)


@pytest.mark.parametrize("swap_ab", [False, True])
@pytest.mark.parametrize("element", ["u4", None])
def test_nothing_past_k_is_added(element, swap_ab):
    n, k = 136, 330
    b = codes(n=n, k=k) if element else integers(n, k, dtype=torch.int8).mT
    tensors = {"a": integers(24, k), "b": b, "scale": steps(42, n), "factor": integers(k)}
    exact(Spec(b_dtype=element, b_prologue=divided), tensors, swap_ab=swap_ab)


@pytest.mark.parametrize("swap_ab", [False, True])
def test_codes_without_a_prologue(swap_ab):
    tensors = {"a": integers(24, 200), "b": codes(n=72, k=200), "b_scale": steps(1, 72, dtype=FP32)}
    exact(Spec(b_dtype="u4", b_scale="channel"), tensors, swap_ab=swap_ab)


def test_experts_under_a_gate_of_halves():
    @qgemm.epilogue
    def gated(acc):
        first, second = ql.split_halves(acc)
        return first - 2 * second

    tensors = {"a": integers(40, 384), "b": codes(3, n=320, k=384), "scale": steps(3, 3, 320)}
    tensors |= {"cu_seqlens": offsets([5, 0, 30]).cpu(), "a_index": torch.randint(0, 40, (35,))}
    fields = {"varlen": "m", "gather": True, "epilogue": gated}
    exact(Spec(b_dtype="u4_fragments", b_prologue=symmetric, **fields), tensors)


@pytest.mark.parametrize(
    ("dtype", "kind", "m"), [(E4M3, "1x128", 300), (torch.int8, "channel", 20), (E4M3, None, 1)]
)
def test_by_an_eight_bit_a(dtype, kind, m):
    """With so few ones in A, the sums stay within the bits that FP8 tensor cores keep."""
    n, k = 264, 416
    a = (integers(m, k) * (torch.rand(m, k) < 0.25)).to(dtype)
    tensors = {"a": a, "b": codes(n=n, k=k), "scale": steps(4, n)}
    tensors["a_scale"] = kind and steps(m, 4 if kind == "1x128" else 1, dtype=FP32)
    exact(Spec(a_scale=kind, b_dtype="u4_fragments", b_prologue=symmetric), tensors)


def test_blocks_in_an_epilogue():
    @qgemm.epilogue
    def blockwise(acc, blocks: ql.Blocks(3, 5)):
        return acc * blocks

    tensors = {"a": integers(2, 70, 64), "b": integers(64, 136), "blocks": integers(2, 24, 28)}
    exact(Spec(epilogue=blockwise), tensors)
