"""`quantize` and `ql.quantize` give blocked scales that products and torch's layout agree on."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import meta
from scaled import E4M3
from test_compile_blackwell import assert_matches_plan

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError

BLOCKED = {"scale_layout": "blocked"}
BOUNDS = [2, 90, 90, 91, 300]


def tiled(plain):
    """From the layout's definition, for scales with K last."""
    rows, columns = plain.shape[-2:]
    padded = F.pad(plain.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    if not padded.numel():
        return padded.flatten()
    return padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def assert_holds_tiles(blocked, pieces):
    """One after another, and then zeros."""
    expected, flat = torch.cat([tiled(piece) for piece in pieces]), blocked.view(torch.uint8)
    assert flat.is_contiguous()
    assert torch.equal(flat.flatten(), F.pad(expected, (0, flat.numel() - len(expected))))


def groups_along_k(plain, block):
    spans = enumerate(itertools.pairwise(BOUNDS))
    return [plain[:, s // block + g :][:, : -((s - e) // block)] for g, (s, e) in spans]


@pytest.mark.parametrize(("kind", "dtype"), [("mx", E4M3), ("nvfp4", "e2m1")])
@pytest.mark.parametrize("shape", [(130, 200), (2, 3, 40, 96), (0, 64)], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_blocked_scales_are_the_plain_ones_in_tiles(kind, dtype, shape, axis):
    x = torch.randn(shape)
    values, plain, *whole = qgemm.quantize(x, kind, dtype, axis)
    same, blocked, *_ = qgemm.quantize(x, kind, dtype, axis, **BLOCKED)
    assert torch.equal(values.view(torch.uint8), same.view(torch.uint8))
    assert blocked.dtype == plain.dtype and blocked.shape[:-2] == shape[:-2]
    assert_holds_tiles(blocked, [plain if axis == -1 else plain.mT])
    options = {"global_scale": whole[0]} if whole else {}
    expected = qgemm.dequantize(values, plain, kind, dtype, axis, **options)
    found = qgemm.dequantize(values, blocked, kind, dtype, axis, **options, **BLOCKED)
    assert torch.equal(found, expected)


@pytest.mark.parametrize("varlen", ["m", "k"])
def test_ragged_groups_are_tiled_apart_as_a_product_takes_them(varlen):
    offsets = torch.tensor(BOUNDS)
    x, w = torch.randn(310, 310), torch.randn(*[4] * (varlen == "m"), 310, 24)
    along_k = {"cu_seqlens": offsets} if varlen == "k" else {}

    def product(of_a, **layout):
        a, a_scale = qgemm.quantize(x, "mx", E4M3, **along_k, **of_a, **layout)
        b, b_scale = qgemm.quantize(w, "mx", E4M3, -2, **along_k, **layout)
        spec = Spec(a_scale="mx", b_scale="mx", varlen=varlen, **layout)
        return qgemm.matmul(spec, a=a, b=b, a_scale=a_scale, b_scale=b_scale, cu_seqlens=offsets)

    rows = {} if along_k else {"cu_rows": offsets}
    assert torch.equal(product(rows, **BLOCKED), product({}))


@qgemm.epilogue
def both_layouts(acc, axis: ql.constexpr):
    return ql.quantize(acc, "mx", E4M3, axis)[1], ql.quantize(acc, "mx", E4M3, axis, **BLOCKED)[1]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("ragged", [False, True])
def test_an_epilogue_gives_the_plain_scales_in_tiles(axis, ragged):
    tensors = {"a": torch.randn(310, 8), "b": torch.randn(4, 8, 200), "axis": axis}
    tensors |= {"cu_seqlens": torch.tensor(BOUNDS)} if ragged else {}
    spec = Spec(epilogue=both_layouts, varlen="m" if ragged else None)
    plain, blocked = qgemm.matmul(spec, tensors)
    pieces = [plain if axis else plain.mT]
    if ragged:
        by_rows = [plain[start:end] for start, end in itertools.pairwise(BOUNDS)]
        pieces = by_rows if axis else groups_along_k(plain.mT, 32)
    assert_holds_tiles(blocked, pieces)


@pytest.mark.parametrize(("target", "axis"), [("h100", 0), ("b200", 1), ("rtx5090", 1)])
def test_the_epilogue_compiles_and_its_plan_is_stored(target, axis):
    tensors = {"a": meta(310, 64), "b": meta(4, 64, 256), "cu_seqlens": meta(5, dtype=torch.int32)}
    spec = Spec(epilogue=both_layouts, varlen="m")
    plan = qgemm.plan(spec, tensors | {"axis": axis}, target, tile=(128, 32), swap_ab=False)
    assert qgemm.Plan.from_json(plan.to_json()) == plan
    assert_matches_plan(plan, "redux.sync.add")


@pytest.mark.parametrize("options", [{}, {"cu_rows": torch.tensor(BOUNDS)}], ids=["dense", "rows"])
def test_under_torch_compile(options):
    def quantized(x):
        return qgemm.quantize(x, "nvfp4", "e2m1", **options, **BLOCKED)[1].view(torch.uint8)

    x = torch.randn(310, 96)
    traced = torch.compile(quantized, backend="aot_eager", fullgraph=True)
    assert torch.equal(traced(x), quantized(x))


@pytest.mark.parametrize(
    ("kind", "shape", "options", "message"),
    [
        ("1x128", (8, 128), BLOCKED, "for 'mx' or 'nvfp4' scales 'blocked'"),
        ("mx", (8, 128), {"scale_layout": "tiled"}, "scale_layout is 'tiled'"),
        ("mx", (8, 128), {"cu_rows": torch.tensor([0, 8])}, "cu_rows needs scale_layout"),
        ("mx", (8, 128), BLOCKED | {"cu_rows": [0, 8]}, "cu_rows needs to be an int32"),
        ("mx", (2, 8, 128), BLOCKED | {"cu_rows": torch.tensor([0, 8])}, "two dimensions"),
    ],
)
def test_refusals(kind, shape, options, message):
    with pytest.raises(SpecError, match=message):
        qgemm.quantize(torch.randn(shape), kind, E4M3, **options)
