"""The Blackwell backends, compiled for their own chips with no GPU."""

import itertools

import pytest
import torch
from harness import meta, rand
from scaled import E4M3, FORMATS, MODES, MX_PAIRS, is_legal, scaled_product

import qgemm
import qgemm.language as ql
from qgemm import PlanError, Spec, epilogues
from qgemm.runtime import device


@qgemm.epilogue
def residual(acc, c: ql.Tile, bias: ql.PerColumn):
    return ql.gelu(acc + bias) + c


@qgemm.epilogue
def reduced(acc):
    return acc * 2 + 1, ql.logsumexp(acc, axis=1), ql.sum(acc, axis=0)


@qgemm.epilogue
def quantized(acc, axis: ql.constexpr):
    return ql.quantize(acc, "mx", E4M3, axis)


# With each format, the kind of tcgen05.mma and the end of mma.sync's name.
INSTRUCTIONS = {
    "bf16": ("kind::f16", "f32.bf16.bf16.f32"),
    "tf32": ("kind::tf32", "f32.tf32.tf32.f32"),
    "fp8 blocks": ("kind::f8f6f4", "f32.e4m3.e4m3.f32"),
    "int8 channel": ("kind::i8", "s32.s8.s8.s32"),
    "nvfp4": ("mxf4nvf4.block_scale.block16", "mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1"),
    "mxfp8 by mxfp4": ("mxf8f6f4.block_scale.block32", "scale_vec::1X.f32.e4m3.e2m1.f32.ue8m0"),
    "bf16 by mxfp4": ("kind::f16", "f32.bf16.bf16.f32"),
}
EPILOGUES = [
    (epilogues.linear, {}),
    (residual, {}),
    (epilogues.swiglu, {"keep_preactivation": True}),
    (epilogues.swiglu, {"halves": True}),
    (reduced, {}),
    (quantized, {"axis": 1}),
    (quantized, {"axis": 0}),
]
CHOICES = {
    "sm100": {
        "target": ["b200", "b300"],
        "shape": [
            {"tile": (128, 128), "cluster": (1, 1)},
            {"tile": (256, 128)},
            {"tile": (128, 64)},
        ],
        "scheduler": ["static", "dynamic", "one_tile", "clc"],
    },
    "sm120": {
        "target": ["rtx5090", "rtxpro6000", "spark"],
        "shape": [{"schedule": "pingpong"}, {"schedule": "cooperative"}],
        "scheduler": ["static", "dynamic", "one_tile"],
    },
}


def pairwise(*factors):
    """49 rows in which every two values of two factors meet: an orthogonal array of order 7."""
    for i, j in itertools.product(range(7), repeat=2):
        levels = [j, *((i + step * j) % 7 for step in range(len(factors) - 1))]
        yield tuple(x[level % len(x)] for x, level in zip(factors, levels, strict=True))


def spread():
    for arch, choices in CHOICES.items():
        rows = pairwise(
            list(INSTRUCTIONS), MODES, EPILOGUES, [1, 3, "stream"], [False, True], *choices.values()
        )
        for number, row in enumerate(rows):
            if is_legal(*row[:2]):
                yield pytest.param(arch, *row, id=f"{arch}-{number}-{row[0]}-{row[1]}")


def assert_matches_plan(plan, *instructions):
    kernel = qgemm.compile(plan)
    for instruction in (f".target {plan.target.chip}", "cp.async.bulk.tensor", *instructions):
        assert instruction in kernel.ptx
    assert kernel.resources == (plan.config.launch_registers, 0, plan.smem_bytes)
    return kernel


@pytest.mark.parametrize(
    "arch, formats, mode, epilogue, split_k, blocked, target, shape, scheduler", list(spread())
)
@pytest.mark.sampled(8)
def test_a_pairwise_spread(
    arch, formats, mode, epilogue, split_k, blocked, target, shape, scheduler
):
    fields, tensors, *_ = scaled_product(
        formats, mode, n=256, k=384, blocked=blocked and "fp4" in formats
    )
    function, arguments = epilogue
    if function is residual:
        arguments = {"c": rand(331, 256), "bias": rand(256)}
    target = "b200" if target == "b300" and formats.startswith("int8") else target
    pins = shape | {"split_k": split_k, "scheduler": scheduler}
    plan = qgemm.plan(Spec(**fields, epilogue=function), tensors | arguments, target, **pins)
    expected = [INSTRUCTIONS[formats][arch == "sm120"]]
    if arch == "sm100":
        group = f"cta_group::{plan.tile[0] // 128}"
        expected += [f"tcgen05.{name}.{group}" for name in ("alloc", "mma", "commit", "dealloc")]
        expected += ["tcgen05.ld", *["try_cancel"] * (scheduler == "clc")]
        expected += ["tcgen05.cp"] * plan.config.desc.arithmetic.block_scaled
        expected += ["f32x2"] * (function in (residual, reduced))
    assert "wgmma" not in assert_matches_plan(plan, *expected).ptx


@pytest.mark.parametrize("formats", MX_PAIRS)
@pytest.mark.sampled(3)
def test_every_mx_pair_is_native_on_sm120(formats):
    fields, tensors, *_ = scaled_product(formats, "dense", k=256)
    plan = qgemm.plan(Spec(**fields), tensors, "rtx5090", tile=(64, 16))
    names = formats.split(" by ")
    kind = (
        "mxf4.block_scale.scale_vec::2X"
        if set(names) == {"e2m1"}
        else "mxf8f6f4.block_scale.scale_vec::1X"
    )
    unpacks = [name for name in names if name[1] in "23"] if "mxf8" in kind else []
    loads = [f"b8x16.{'b4x16_p64' if name == 'e2m1' else 'b6x16_p32'}" for name in unpacks]
    assert_matches_plan(plan, f"{kind}.f32.{'.'.join(names)}.f32.ue8m0", *loads)


SIZE = 8192
LARGE = {"a": meta(SIZE, SIZE), "b": meta(SIZE, SIZE).mT}


def large(element, kind, block):
    stored = torch.uint8 if isinstance(element, str) else element
    depth = SIZE // 2 if element == "e2m1" else SIZE
    scales = meta(SIZE * SIZE // block, dtype=torch.uint8)
    packed = dict.fromkeys(("a_dtype", "b_dtype"), element if stored == torch.uint8 else None)
    tensors = {"a": meta(SIZE, depth, dtype=stored), "b": meta(SIZE, depth, dtype=stored).mT}
    spec = Spec(a_scale=kind, b_scale=kind, scale_layout="blocked", **packed)
    return spec, tensors | {"a_scale": scales, "b_scale": scales}


@pytest.mark.parametrize("target", ["b200", "rtxpro6000"])
@pytest.mark.parametrize(
    "product",
    [
        (Spec(), LARGE),
        (Spec(symmetric=True), LARGE),
        (
            Spec(scatter=True),
            LARGE | {"out_index": meta(SIZE, dtype=torch.int32), "out": LARGE["a"]},
        ),
        (Spec(out_layout="col"), {name: x.mT.half() for name, x in LARGE.items()}),
        large(E4M3, "mx", 32),
        large("e2m1", "mx", 32),
        large("e2m1", "nvfp4", 16),
    ],
    ids=["bf16", "symmetric", "scatter", "transposed", "mxfp8", "mxfp4", "nvfp4"],
)
@pytest.mark.sampled(2)
def test_the_planners_own_choice_for_a_large_product(product, target):
    plan = qgemm.plan(*product, target)
    assert all(feed.by == "tma" for feed in plan.config.microscale_loads)
    assert ("Tensor memory" in plan.explain()) == plan.config.paired == (target == "b200")
    assert_matches_plan(plan)


@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.sampled(6)
def test_every_format_plans_in_every_mode(formats):
    for mode, target in itertools.product(MODES, ("b200", "spark")):
        if is_legal(formats, mode):
            fields, tensors, *_ = scaled_product(formats, mode)
            plan = qgemm.plan(Spec(**fields), tensors, target, tile=(128, 64), cluster=(1, 1))
            assert qgemm.Plan.from_json(plan.to_json()) == plan


def test_b300_refuses_int8():
    fields, tensors, *_ = scaled_product("int8 channel", "dense")
    with pytest.raises(PlanError, match="b300 has no int8"):
        qgemm.plan(Spec(**fields), tensors, "b300")


@pytest.mark.parametrize(
    ("k", "offset", "copied"), [(256, 0, False), (192, 0, True), (256, 16, True)]
)
def test_unpacking_asks_more_of_alignment(k, offset, copied):
    b = meta(64, 256, dtype=torch.uint8)[:, offset : offset + k // 2].mT
    scales = meta(64, 8, dtype=torch.uint8)[:, : k // 32]
    tensors = {"a": meta(64, k, dtype=E4M3), "b": b, "a_scale": scales, "b_scale": scales.mT}
    spec = Spec(a_scale="mx", b_scale="mx", b_dtype="e2m1")
    assert ("to unpack it" in qgemm.plan(spec, tensors, "rtx5090").explain()) == copied
    assert "copy of" not in qgemm.plan(spec, tensors, "h100").explain()


@pytest.mark.parametrize(
    ("name", "capability", "target"),
    [
        ("NVIDIA B200", (10, 0), "b200"),
        ("NVIDIA B300", (10, 3), "b300"),
        ("NVIDIA GeForce RTX 5080", (12, 0), "rtx5090"),
        ("NVIDIA RTX PRO 6000", (12, 0), "rtxpro6000"),
        ("NVIDIA GB10", (12, 1), "spark"),
    ],
)
def test_a_gpu_finds_its_target(name, capability, target):
    found = device.describe_gpu(name, capability, 84, 16 << 30)
    assert (found.name, found.sms) == (target, 84)


def test_an_architecture_that_never_ran_warns_once(recwarn):
    device.warn_if_unproven.cache_clear()
    for arch in ("sm90", "sm100", "sm100", "sm120", "sm120"):
        device.warn_if_unproven(arch)
    assert ["qgemm selftest" in str(warning.message) for warning in recwarn] == [True, True]
