"""Hopper's swapped tiles: few rows, and narrow weights that are dequantised in registers."""

import pytest
import torch
from groups import GROUPINGS, everything, everything_for, ragged_m
from harness import DEVICE, assert_close, check, ints, operands, rand, run
from scaled import check_scaled, pack_bits, scaled_product, table

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues

pytestmark = [pytest.mark.gpu, pytest.mark.own_backend]

BF16 = torch.bfloat16
SWAPPED = {"schedule": "swapped", "max_sms": 4}


def several_tiles(name, k):
    tensors = operands(600, 416, k)
    return {
        "plain": (Spec(), tensors),
        "residual": (Spec(), tensors | {"c": rand(600, 416)}),
        "swiglu": (Spec(epilogue=epilogues.swiglu), tensors | {"halves": True}),
        "normed": (Spec(epilogue=normed_with_its_best), tensors),
    }[name]


@pytest.mark.parametrize(
    ("tile", "cluster", "a_order", "b_order"),
    [
        ((16, 128), (1, 1), "row", "col"),
        ((32, 256), (1, 2), "col", "row"),
        ((48, 128), (2, 1), "col", "col"),
        ((96, 256), (1, 1), "row", "row"),
        ((128, 256), (2, 2), "row", "col"),
        ((256, 128), (1, 2), "row", "col"),
    ],
    ids=str,
)
def test_tiles(tile, cluster, a_order, b_order):
    for m, n, k in [(8, 520, 456), (600, 264, 72)]:
        tensors = operands(m, n, k, a_order=a_order, b_order=b_order)
        check(Spec(), tensors, tile=tile, cluster=cluster, **SWAPPED)


@pytest.mark.parametrize(
    ("tile", "pins"),
    [
        ((128, 128), {"cluster": (2, 1)}),
        ((160, 128), {"cluster": (1, 2), "split_k": 3}),
        ((256, 128), {"scheduler": "dynamic"}),
        ((96, 192), {"cluster_k": 2, "max_sms": None}),
        ((128, 192), {"split_k": "stream"}),
        ((192, 192), {"cluster": (2, 2)}),
        ((192, 192), {"cluster": (2, 1), "split_k": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["plain", "residual", "swiglu", "normed"])
def test_one_kernel_serves_each_trim(name, tile, pins):
    """A tile that stored all of its last strip would overwrite rows of the next."""
    kernels = set()
    for trim in (0, 8, 16, 24):
        spec, tensors = several_tiles(name, k=456)
        trimmed = SWAPPED | {"tile": (tile[0] - trim, tile[1]), "cluster": (1, 1)}
        trimmed |= {"stages": 3, "split_k": pins.get("cluster_k", 1)} | pins
        kernels.add(qgemm.plan(spec, tensors, **trimmed).config)
        check(spec, tensors, **trimmed)
    assert len(kernels) == 1


@pytest.mark.own_backend
@pytest.mark.parametrize(
    ("tile", "cluster"),
    [((160, 256), (2, 1)), ((96, 256), (1, 1)), ((192, 256), (1, 1)), ((200, 192), (1, 2))],
    ids=str,
)
def test_a_bare_product_takes_tiles_too_large_to_turn_into_strips(tile, cluster):
    for trim, sms in [(0, None), (8, 4), (16, None), (24, 4)]:
        pins = {"tile": (tile[0] - trim, tile[1]), "cluster": cluster, "split_k": 1}
        check(*several_tiles("plain", k=840), **SWAPPED | pins | {"max_sms": sms})


@pytest.mark.parametrize(
    ("tile", "pins"),
    [
        ((152, 192), {"cluster": (1, 1)}),
        ((160, 192), {"cluster": (1, 2), "split_k": 2}),
        ((184, 192), {"cluster": (2, 1), "scheduler": "dynamic"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["plain", "residual", "swiglu"])
def test_one_wave_has_stages_over_the_output_slots(name, tile, pins):
    spec, tensors = several_tiles(name, k=1480)
    pins = SWAPPED | {"tile": tile, "split_k": 1, "stages": 3} | pins
    one_wave, many = (qgemm.plan(spec, tensors, **pins | {"max_sms": x}) for x in (None, 4))
    assert one_wave.config == many.config
    assert many.config.extra_stages and one_wave.sizes.is_one_wave and not many.sizes.is_one_wave
    for sms in (None, 4):
        check(spec, tensors, **pins | {"max_sms": sms})


@pytest.mark.parametrize(
    ("tile", "pins"),
    [
        ((192, 128), {"cluster": (1, 4)}),
        ((128, 192), {"split_k": "stream"}),
        ((160, 192), {"cluster": (2, 1), "split_k": 2}),
        ((192, 192), {"split_k": 3}),
        ((128, 256), {"cluster": (1, 2)}),
    ],
    ids=str,
)
def test_few_output_slots_store_a_tile_in_more_rounds(tile, pins):
    for trim, sms in [(0, 4), (8, None), (24, 4)]:
        trimmed = {"tile": (tile[0] - trim, tile[1]), "cluster": (1, 1), "split_k": 1} | pins
        trimmed = SWAPPED | trimmed | {"max_sms": sms}
        spec, tensors = several_tiles("plain", k=456)
        assert qgemm.plan(spec, tensors, **trimmed).config.spared_slots
        check(spec, tensors, **trimmed)


@pytest.mark.parametrize("tile", [(24, 128), (72, 64), (200, 64)], ids=str)
@pytest.mark.parametrize("name", ["plain", "residual", "swiglu"])
def test_a_tile_ends_halfway_down_a_strip(name, tile):
    for sms in (None, 4):
        pins = {"tile": tile, "cluster": (1, 1), "split_k": 1, "max_sms": sms}
        check(*several_tiles(name, k=200), **SWAPPED | pins)


def test_a_tile_of_ragged_rows_ends_halfway_down_a_strip():
    tensors = ragged_m(GROUPINGS[1], n=256, before=9, after=39)
    check(Spec(varlen="m"), tensors, tile=(40, 128), **SWAPPED)


@pytest.mark.parametrize(("gather", "rows"), [(False, 32), (True, 16), (True, 96)])
def test_any_epilogue_on_ragged_rows(gather, rows):
    tensors = ragged_m(GROUPINGS[1], n=256, before=9, after=39, gather=gather)
    tensors = everything_for(tensors, (sum(GROUPINGS[1]) + 48,), 4)
    check(
        Spec(varlen="m", gather=gather, epilogue=everything), tensors, tile=(rows, 128), **SWAPPED
    )


@qgemm.epilogue
def normed_with_its_best(acc):
    normed = acc * ql.rsqrt(ql.mean(acc * acc, axis=1, keepdim=True, block=16) + 1e-3)
    return normed, ql.argmax(acc, axis=1)


@pytest.mark.parametrize(
    ("tile", "split"),
    [
        ((8, 64), {"cluster_k": 3}),
        ((8, 256), {"split_k": 1, "max_sms": 2}),
        ((16, 64), {"split_k": 1, "max_sms": 1}),
        ((16, 128), {"cluster_k": 2}),
        ((16, 128), {"split_k": 3}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["swiglu", "rotary", "normed"])
def test_warps_share_the_columns_of_a_short_tile(name, tile, split):
    """The last tile has shares that lie wholly past the edge."""
    tensors, angles = operands(21, 544, 520), rand(21, 16)
    epilogue, arguments = {
        "swiglu": (epilogues.swiglu, {"halves": True, "bias": rand(544)}),
        "rotary": (
            epilogues.rotary,
            {"cos": angles, "sin": -angles, "head_dim": 32, "halves": True},
        ),
        "normed": (normed_with_its_best, {}),
    }[name]
    product, pins = (Spec(epilogue=epilogue), tensors | arguments), {"tile": tile, "swap_ab": True}
    assert qgemm.plan(*product, **pins, **split).config.column_shares > 1
    check(*product, **pins, **split)


@pytest.mark.parametrize(
    ("formats", "mode", "tile"),
    [
        ("fp8 channel", "dense", (128, 128)),
        ("fp8 blocks", "gather m", (16, 256)),
        ("fp8 rows", "masked", (64, 128)),
        ("int8 channel", "m", (32, 128)),
        ("tf32", "batched", (16, 128)),
        ("bf16 by mxfp4", "dense", (256, 128)),
        ("bf16 by mxfp4", "gather m", (16, 128)),
        ("bf16 by mxfp4", "masked", (128, 256)),
        ("fp16 by nvfp4", "m", (32, 256)),
        ("fp16 by int8", "dense", (16, 128)),
        ("bf16 by fp8 blocks", "batched", (64, 128)),
    ],
    ids=str,
)
def test_formats(formats, mode, tile):
    for k in (332, 1000):  # their scales' lines are 4-byte aligned only for the second
        check_scaled(formats, mode, pins=SWAPPED | {"tile": tile}, k=k)


@pytest.mark.parametrize("tile", [(16, 128), (128, 256), (256, 128)], ids=str)
def test_stages_with_small_scales_among_those_with_large_ones(tile):
    tensors = operands(40, 520, 1024)
    tensors["b"][300:330, ::7] *= 4096
    b, b_scale = qgemm.quantize(tensors["b"], "mx", "e2m1", axis=0)
    spec = Spec(b_dtype="e2m1", b_scale="mx", out_dtype=torch.float32)
    result = run(spec, {"a": tensors["a"], "b": b, "b_scale": b_scale}, tile=tile, **SWAPPED)
    weight = qgemm.dequantize(b, b_scale, "mx", "e2m1", axis=0)
    for columns in (slice(0, None, 7), slice(1, None, 7)):
        assert_close(result[:, columns], tensors["a"].double() @ weight[:, columns].double())


def test_blocked_scales_halves_and_a_split():
    pins, extra = SWAPPED | {"tile": (16, 128), "split_k": 3}, {"halves": True}
    check_scaled(
        "bf16 by mxfp4", "dense", {"epilogue": epilogues.swiglu}, extra, pins, k=1152, blocked=True
    )


@pytest.mark.parametrize(
    ("dtype", "step", "largest"),
    [(BF16, 11, 110), (BF16, 6, 0), (BF16, 1, 1), (torch.float16, 1, 10)],
    ids=["bf16", "bf16, small scales", "bf16, one scale of 2", "fp16"],
)
def test_every_pair_of_codes_is_dequantized_exactly(dtype, step, largest):
    pairs = torch.arange(256, device=DEVICE)
    codes = torch.stack([pairs % 16, pairs // 16], 1).flatten().expand(21, -1)
    exponents = largest - step * torch.arange(21, device=DEVICE)
    tensors = {"a": torch.eye(512, dtype=dtype, device=DEVICE), "b": pack_bits(codes, "e2m1").mT}
    tensors["b_scale"] = (exponents + 127).to(torch.uint8)[:, None].repeat(1, 16).mT
    result = run(Spec(b_dtype="e2m1", b_scale="mx", out_dtype=torch.float32), tensors, **SWAPPED)
    assert torch.equal(result, (table("e2m1")[codes].mT * 2.0 ** exponents.double()).float())


@pytest.mark.runtime
@pytest.mark.parametrize("formats", ["fp8 blocks", "bf16 by mxfp4", "tf32"])
def test_swapping_changes_no_bit(formats):
    fields, tensors, *_ = scaled_product(formats, "gather m", k=1100)
    spec = Spec(**fields, batch_invariant=True, out_dtype=torch.float32)
    assert torch.equal(run(spec, tensors, **SWAPPED), run(spec, tensors, schedule="cooperative"))


@pytest.mark.runtime
def test_a_row_has_the_same_bits_alone_among_thousands_and_in_any_group():
    tensors = operands(8193, 1024, 2048)
    a, b = tensors.values()
    spec = Spec(batch_invariant=True, out_dtype=torch.float32)
    whole = qgemm.matmul(spec, tensors)
    assert torch.equal(qgemm.matmul(spec, a=a[-1:], b=b), whole[-1:])
    grouped = Spec(**vars(spec) | {"varlen": "m"})
    for bounds in ([0, 1, 77, 8193], [0, 8192, 8192, 8193]):
        result = qgemm.matmul(grouped, a=a, b=b.expand(3, -1, -1), cu_seqlens=ints(bounds))
        assert torch.equal(result, whole)
