import pytest
import torch
from harness import DEVICE, assert_close, rand, run
from scaled import (
    E4M3,
    FORMATS,
    MAGNITUDES,
    MODES,
    check_scaled,
    is_legal,
    pack_bits,
    scaled_operand,
    table,
)

import qgemm
from qgemm import Spec, epilogues

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]


@pytest.mark.parametrize("formats", FORMATS)
def test_every_format(formats):
    for k in (332, 512, 0):
        check_scaled(
            formats,
            "dense",
            k=k,
            pins={"tile": (128, 128), "schedule": "cooperative", "max_sms": 4},
        )


EVERYWHERE = [
    "fp8 channel",
    "fp8 blocks",
    "int8 channel",
    "tf32",
    "bf16 blocks",
    "nvfp4",
    "bf16 by mxfp4",
]


@pytest.mark.parametrize(
    ("formats", "mode"), [(f, mode) for f in EVERYWHERE for mode in MODES[1:] if is_legal(f, mode)]
)
def test_every_mode(formats, mode):
    check_scaled(formats, mode)


@pytest.mark.parametrize("mode", MODES[:-1])
def test_blocked_scales(mode):
    check_scaled("nvfp4" if mode in ("batched", "k") else "mxfp8 by mxfp4", mode, blocked=True)


@pytest.mark.parametrize(
    ("formats", "tile", "cluster", "schedule"),
    [
        ("fp8 blocks", (256, 128), (2, 1), "cooperative"),
        ("fp8 blocks", (128, 256), (1, 2), "cooperative"),
        ("fp16 blocks", (128, 256), (1, 1), "cooperative"),
        ("int8 blocks", (128, 256), (1, 1), "cooperative"),
        ("fp8 blocks", (192, 96), (2, 2), "cooperative"),
        ("fp8 rows", (64, 176), (2, 1), "pingpong"),
        ("fp8 tensor", (128, 208), (2, 1), "cooperative"),
        ("tf32", (128, 192), (2, 1), "pingpong"),
        ("bf16 by mxfp4", (256, 128), (1, 2), "cooperative"),
        ("bf16 by mxfp4", (192, 80), (1, 1), "pingpong"),
    ],
    ids=str,
)
@pytest.mark.other_pins(accepted=False)
def test_other_tiles(formats, tile, cluster, schedule):
    pins = {"tile": tile, "cluster": cluster, "schedule": schedule, "max_sms": 4}
    check_scaled(formats, "dense", pins=pins, m=600, n=776, k=1100)


@pytest.mark.own_backend
@pytest.mark.parametrize(
    ("formats", "tile", "schedule", "stages"),
    [
        ("fp8 blocks", (64, 64), "pingpong", None),
        ("fp8 rows", (128, 128), "cooperative", 2),
        ("int8 blocks", (32, 64), "swapped", 3),
        ("fp8 blocks", (128, 64), "pingpong", 2),
        ("fp8 blocks", (128, 256), "cooperative", 2),
    ],
    ids=str,
)
def test_a_loop_that_looks_ahead_ends_after_any_count_of_stages(formats, tile, schedule, stages):
    pins = {"tile": tile, "schedule": schedule, "stages": stages, "cluster": (2, 1), "split_k": 1}
    for k in (48, 256, 300, 512, 640):
        check_scaled(formats, "dense", pins=pins | {"max_sms": 4}, m=600, n=776, k=k)


@pytest.mark.own_backend
@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("mode", ["dense", "batched", "m", "masked", "k"])
def test_consumers_load_the_scales_of_the_widest_tile(mode, split_k):
    pins = {"tile": (128, 256), "swap_ab": False, "cluster": (2, 1), "split_k": split_k}
    for n, k in [(392, 332), (776, 1100), *[(72, 0)] * (mode != "k")]:
        check_scaled("fp8 blocks", mode, pins=pins, n=n, k=k)


@pytest.mark.own_backend
def test_consumers_load_the_scales_of_each_half_of_a_gate():
    pins = {"tile": (128, 256), "swap_ab": False, "cluster": (1, 1), "split_k": 1}
    fields, extra = {"epilogue": epilogues.swiglu}, {"halves": True}
    check_scaled("fp8 blocks", "dense", fields, extra, pins=pins, n=2 * 384)


@pytest.mark.parametrize(("halves", "n"), [(False, 512), (True, 2 * 192), (True, 2 * 100)])
@pytest.mark.parametrize("formats", ["fp8 blocks", "fp8 channel", "bf16 by mxfp4"])
def test_gather_and_swiglu(formats, halves, n):
    extra = {"halves": halves, "keep_preactivation": True}
    check_scaled(formats, "gather m", {"epilogue": epilogues.swiglu}, extra, n=n)


def test_symmetric_and_scatter():
    tensors, fields, a = scaled_operand("a", (), 520, 300, E4M3, "1x128")
    tensors |= {"b": tensors["a"].mT, "b_scale": tensors["a_scale"].mT}
    result = run(Spec(**fields, b_scale="1x128", symmetric=True), tensors)
    assert_close(result, a @ a.mT)
    assert torch.equal(result, result.mT)
    index, out = torch.randperm(520, device=DEVICE), rand(520, 520)
    run(Spec(**fields, b_scale="1x128", scatter=True), tensors | {"out_index": index, "out": out})
    assert_close(out[index], a @ a.mT)


def test_plain_int8_is_exact():
    a, b = torch.randint(100, 128, (2, 200, 9001), dtype=torch.int8, device=DEVICE)
    bias = torch.randint(99, (200,), device=DEVICE)
    result = run(Spec(), {"a": a, "b": b.mT.contiguous(), "bias": bias})
    assert result.dtype == torch.int32
    assert torch.equal(result.double(), a.double() @ b.double().mT + bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("element", MAGNITUDES)
def test_every_code_and_scale_is_dequantized_exactly(element, dtype):
    exponents = torch.arange(
        *((-120, 112) if dtype == torch.bfloat16 else (-10, 11)), device=DEVICE
    )
    codes = (torch.arange(64, device=DEVICE) % len(table(element))).expand(len(exponents), -1)
    scales = (exponents + 127).to(torch.uint8).expand(2, -1)
    tensors = {"a": torch.eye(64, dtype=dtype, device=DEVICE), "b": pack_bits(codes, element).mT}
    spec = Spec(b_dtype=element, b_scale="mx", out_dtype=torch.float32)
    expected = table(element)[codes].mT * 2.0 ** exponents.double()
    assert torch.equal(run(spec, tensors | {"b_scale": scales}), expected.float())


@pytest.mark.runtime
@pytest.mark.parametrize(
    "kinds", [("tensor",) * 2, ("channel",) * 2, ("1x128", "128x128")], ids=str
)
def test_a_long_k_is_as_accurate_as_scaled_mm(kinds):
    a, a_scale = qgemm.quantize(rand(256, 16384).abs(), kinds[0], E4M3)
    b, b_scale = qgemm.quantize(rand(16384, 256).abs(), kinds[1], E4M3, axis=0)
    if kinds[0] == "1x128":
        a_scale, b_scale = a_scale.mT.contiguous().mT, b_scale.mT.contiguous().mT
    exact = (
        qgemm.dequantize(a, a_scale, kinds[0]).double()
        @ qgemm.dequantize(b, b_scale, kinds[1], axis=0).double()
    )
    spec = Spec(a_scale=kinds[0], b_scale=kinds[1])
    ours = qgemm.matmul(spec, a=a, b=b, a_scale=a_scale, b_scale=b_scale)
    theirs = torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16)
    assert (ours - exact).norm() <= 1.02 * (theirs - exact).norm()
