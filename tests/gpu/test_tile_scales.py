"""The pass that tiles MX and NVFP4 scales for Blackwell, byte for byte. Any GPU can run it."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ints
from scaled import BLOCKS, scaled_operand, to_blocked

from qgemm import Spec
from qgemm.frontend.call import check_call
from qgemm.lowering.problem import build_problem
from qgemm.planner.target import TARGETS
from qgemm.runtime.cache import binary_for
from qgemm.runtime.tile_scales import ScaleTiler

pytestmark = [pytest.mark.gpu, pytest.mark.own_backend]

HOPPER = replace(TARGETS["b200"], chip="sm_90a")
SIZES = [130, 0, 1, 256, 127, 300, *[3, 0, 41] * 11]  # more groups than a warp has lanes
TOKENS, N, K = 200, 136, 616


def product(kind, mode, blocked, bounds):
    """The same scales, whatever their layout."""
    torch.manual_seed(0)
    ragged, gather = mode.split()[-1], mode.startswith("gather")
    m, k = bounds[-1] + 9 if ragged == "m" else 150, bounds[-1] // 2 * 2 + 8 if mode == "k" else K
    leading = {"batched": (2, 3), "m": (len(SIZES),)}.get(ragged, ())
    of_a = {"k_bounds": bounds} if mode == "k" else {"row_bounds": bounds} if mode == "m" else {}
    a_shape = leading[1:], TOKENS if gather else m, k
    a, a_fields, _ = scaled_operand("a", *a_shape, "e2m1", kind, blocked, **of_a)
    b_shape, k_bounds = ((2, 1) if ragged == "batched" else leading, N, k), of_a.get("k_bounds")
    b, b_fields, _ = scaled_operand("b", *b_shape, "e2m1", kind, blocked, k_bounds=k_bounds)
    tensors, varlen = a | b, ragged if ragged in "mk" else None
    tensors.pop("b_global_scale", None)
    if gather:
        tensors["a_index"] = torch.randint(-1, TOKENS + 2, (*leading[:-1], 1, m), device=DEVICE)
        tensors["a_index"] = tensors["a_index"][0] if varlen else tensors["a_index"]
    if varlen:
        tensors |= {"cu_seqlens": ints(bounds)} if bounds[0] else {"offs": ints(bounds[1:])}
    fields = a_fields | b_fields | {"scale_layout": "blocked" if blocked else "plain"}
    return Spec(varlen=varlen, gather=gather, **fields), tensors


def padded_tiles(codes):
    return to_blocked(F.pad(codes, (0, -codes.shape[-1] % 4, 0, -codes.shape[-2] % 128)))


def expected_tiles(name, spec, plain, bounds):
    codes = plain[f"{name}_scale"].view(torch.uint8)
    codes, block = codes.mT if name == "b" else codes, BLOCKS[spec.a_scale][1]
    if spec.gather and name == "a":
        index = plain["a_index"][..., None]
        codes = codes.expand(*index.shape[:-3], *codes.shape)
        index = index.expand(*codes.shape[:-2], -1, codes.shape[-1])
        codes = codes.gather(-2, index.clamp(0, TOKENS - 1)) * ((index >= 0) & (index < TOKENS))
    if spec.varlen == "m" and name == "a":
        return torch.cat([padded_tiles(codes[start:end]) for start, end in pairwise(bounds)])
    if spec.varlen == "k":
        stages = plain["a"].shape[-1] * 2 // 256 + len(SIZES)
        given, codes = codes, codes.new_zeros(len(codes), stages * 256 // block)
        for group, (start, end) in enumerate(pairwise(bounds)):
            source, place = start // block + group, (start // 256 + group) * 256 // block
            count = math.ceil((end - start) / block)
            codes[:, place : place + count] = given[:, source : source + count]
    return padded_tiles(codes)


def lay_out(scales, layout):
    codes = scales.view(torch.uint8)
    if layout == "words":
        return F.pad(codes, (0, 4 + -codes.shape[-1] % 4), value=0xFF)[..., : codes.shape[-1]]
    if layout == "transposed":
        return codes.mT.contiguous().mT
    return F.pad(codes, (1, 0))[1:] if layout == "blocked, unaligned" else codes


@pytest.mark.parametrize("layout", ["words", "transposed", "blocked", "blocked, unaligned"])
@pytest.mark.parametrize("mode", ["dense", "batched", "m", "gather m", "gather batched", "k"])
@pytest.mark.parametrize(("kind", "start"), [("mx", 0), ("nvfp4", 300)])
def test_tiles_hold_each_scale_and_zeros(kind, start, mode, layout):
    bounds = list(accumulate(SIZES, initial=start))
    spec, tensors = product(kind, mode, "blocked" in layout, bounds)
    plain = product(kind, mode, False, bounds)[1]
    tensors["a_scale"] = lay_out(tensors["a_scale"], layout)
    call = check_call(spec, tensors)
    placed = {x.storage.name: x for x in build_problem(call, "sm100", tiled="ab")[1]}
    for name in "ab":
        tiler = ScaleTiler(call, placed[f"{name}_scale"], HOPPER)
        expected = expected_tiles(name, spec, plain, bounds)
        assert len(expected) <= tiler.nbytes
        if harness.COMPILE_ONLY:
            binary_for(tiler.recipe)
        else:
            assert torch.equal(tiler(tensors, call.device.index)[: len(expected)], expected)
