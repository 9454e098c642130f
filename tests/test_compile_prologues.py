"""Prologues compile without spills, and take the path that their form allows."""

import re

import pytest
import torch
from harness import meta
from prologues import normalised, two_bit
from sass import overwritten_fragments

import qgemm
import qgemm.language as ql
from qgemm import Spec

SIZE = 4096
CODES = {"b": meta(SIZE, SIZE // 2, dtype=torch.uint8).mT, "scale": meta(SIZE // 128, SIZE)}


@qgemm.prologue
def int4(codes, scale: ql.Blocks(128, 1)):
    return (codes - 8) * scale


INT4 = Spec(b_dtype="u4_fragments", b_prologue=int4)
TWO_BIT = {"b": meta(SIZE, SIZE // 4, dtype=torch.uint8).mT, "scale": meta(SIZE // 64, SIZE)}
NORMALISED = {"b": meta(SIZE, SIZE).mT, "gain": meta(SIZE), "factor": meta(SIZE)}
CASES = {
    "int4 in registers": (INT4, CODES | {"a": meta(16, SIZE)}, "h100", ["ldmatrix", "lop3"]),
    "int4 by warp mma": (INT4, CODES | {"a": meta(1, SIZE)}, "h100", ["mma.sync", "fma.rn.bf16x2"]),
    "int4 by fp8": (
        INT4,
        CODES | {"a": meta(64, SIZE, dtype=torch.float8_e4m3fn)},
        "h100",
        ["k32.f32.e4m3.e4m3"],
    ),
    "a table in registers": (
        Spec(b_dtype="u2", b_prologue=two_bit),
        TWO_BIT | {"a": meta(16, SIZE), "levels": meta(4)},
        "h100",
        ["shfl.sync.idx"],
    ),
    "a through shared memory": (
        Spec(a_prologue=normalised),
        NORMALISED | {"a": meta(SIZE, SIZE)},
        "b200",
        ["tcgen05.mma"],
    ),
    "int4 through shared memory": (INT4, CODES | {"a": meta(SIZE, SIZE)}, "rtx5090", ["lop3"]),
}


@pytest.mark.parametrize(("spec", "tensors", "target", "expected"), CASES.values(), ids=CASES)
@pytest.mark.sampled(2)
def test_compiles(spec, tensors, target, expected):
    kernel = qgemm.compile(qgemm.plan(spec, tensors, target))
    assert kernel.resources.spill_bytes == 0
    assert [text for text in expected if text not in kernel.ptx] == []


def test_many_rows_of_fp8_share_each_decoding_between_two_halves():
    plan = qgemm.plan(INT4, CODES | {"a": meta(SIZE, SIZE, dtype=torch.float8_e4m3fn)}, "h100")
    kernel = qgemm.compile(plan)
    assert kernel.resources.spill_bytes == 0
    assert kernel.ptx.count(f"m64n{plan.tile[0] // 2}k32.f32.e4m3.e4m3") == 2 * 4


@pytest.mark.parametrize(
    ("body", "scale", "zero", "packed"),
    [
        (lambda q, s, z: (q - z) * s, torch.float16, torch.uint8, True),
        (lambda q, s, z: s * q, torch.float16, torch.uint8, True),
        (lambda q, s, z: (q - z) * s, torch.float32, torch.uint8, False),  # beyond fp16's range
        (lambda q, s, z: (q - z) * s, torch.float16, torch.float16, False),
        (lambda q, s, z: (q - 7.5) * s, torch.float16, torch.uint8, False),
        (lambda q, s, z: (z - q) * s, torch.float16, torch.uint8, False),
        (lambda q, s, z: q * s + z, torch.float16, torch.uint8, False),
        (lambda q, s, z: q * (s * q), torch.float16, torch.uint8, False),
    ],
)
def test_only_what_rounds_alike_goes_two_at_a_time(body, scale, zero, packed):
    @qgemm.prologue
    def format(codes, scale: ql.Blocks(128, 1), zero: ql.Blocks(128, 1)):
        return body(codes, scale, zero)

    tensors = CODES | {"a": meta(16, SIZE, dtype=torch.float16)}
    tensors |= {"scale": CODES["scale"].to(scale), "zero": CODES["scale"].to(zero)}
    plan = qgemm.plan(Spec(b_dtype="u4", b_prologue=format), tensors, "h100", tile=(16, 128))
    assert bool(plan.problem.desc.packed_affine) == packed


@pytest.mark.parametrize("format", ["int4", "nf4", "mxfp4"])
@pytest.mark.parametrize("tile", [(256, 128), (168, 64)], ids=str)
@pytest.mark.sampled(1)
def test_decoding_ahead_leaves_the_running_wgmmas_registers_alone(format, tile):
    weight = qgemm.PackedWeight.quantize(torch.randn(256, 512, dtype=torch.bfloat16), format)
    tensors = {"a": torch.empty(300, 512, dtype=torch.bfloat16), "b": weight}
    plan = qgemm.plan(Spec(), tensors, "h100", tile=tile, swap_ab=True)
    sass = qgemm.compile(plan).sass
    assert plan.config.decodes_across_stages and not overwritten_fragments(sass)
    assert overwritten_fragments(re.sub(r"WARPGROUP\.DEPBAR.*?;", "NOP ;", sass))
