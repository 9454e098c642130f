"""Hopper's plans for few rows: low swapped tiles, K split within a cluster, and large clusters.

Nearly every tile here lies at an edge, so some lines of its stages are never loaded.
"""

import shutil
from functools import cache

import pytest
import torch
from groups import everything, everything_for, indices, ragged_m
from harness import DEVICE, assert_close, check, check_allocated, ints, operands, rand, run
from scaled import check_scaled

import qgemm
from qgemm import Spec, epilogues
from qgemm import language as ql
from qgemm.cli import main
from qgemm.testing.epilogues import requantized

pytestmark = [pytest.mark.gpu, pytest.mark.own_backend]

E4M3 = torch.float8_e4m3fn
GROUPS = [1, 0, 7, 8, 9, 0, 17, 40, 131]


def swapped(m, n, cluster_k=1, cluster=(1, 1)):
    """With four SMs, or a cluster's, each CTA takes many tiles."""
    return upright(m, n, cluster_k, cluster) | {"schedule": "swapped"}


def upright(m, n, cluster_k=1, cluster=(1, 1)):
    pins = {"tile": (m, n), "cluster": cluster, "cluster_k": cluster_k, "split_k": cluster_k}
    pins["schedule"] = "pingpong" if m == 64 else "cooperative"
    return pins | ({"max_sms": max(4, cluster[0] * cluster[1])} if cluster_k == 1 else {})


def name(value):
    if not isinstance(value, dict):
        return None
    shape = "{}x{}-{}x{}x{}".format(*value["tile"], *value["cluster"], value["cluster_k"])
    return f"{value['schedule']}-{shape}"


def each(*plans):
    return pytest.mark.parametrize("pins", plans, ids=name)


@cache
def _product_of_nan():
    """Every bit is set, which is NaN in every format that has one."""
    a = torch.full((132 * 128, 512), -1, dtype=torch.int16, device=DEVICE).view(torch.bfloat16)
    tensors = {"a": a, "b": a[:128].T}
    return tensors, qgemm.plan(Spec(), tensors, tile=(128, 128), cluster=(1, 1), split_k=1)


@pytest.fixture(autouse=True)
def stale_nan(monkeypatch):
    """Just before each pinned launch, another one leaves NaN in every SM's shared memory."""
    matmul = qgemm.matmul

    def after_nan(spec, tensors, plan=None):
        if plan and DEVICE == "cuda":
            poison, its_plan = _product_of_nan()
            matmul(Spec(), poison, plan=its_plan)
        return matmul(spec, tensors, plan=plan)

    monkeypatch.setattr(qgemm, "matmul", after_nan)


def edges(pins):
    """Sizes beside the multiples of 8, 16 and 32 within a tile, and beside a cluster's edge."""
    rows, columns = (
        side * count for side, count in zip(pins["tile"], pins["cluster"], strict=True)
    )
    ms = (1, 7, 9, 17, rows + 33, max(rows - 9, 2), 2 * rows - 1, 3 * rows + 8)
    ns = (5 * columns + 8, columns + 40, columns - 8, 24, 8, 2 * columns + 16, columns + 48, 32)
    ks = (1096, 8, 64, 72, 456, 136, 520, 200)  # several are shorter than a stage for each part
    return zip(ms, ns, ks, strict=True)


@each(
    *(swapped(m, 64) for m in (8, 24, 40, 104, 200)),
    *(swapped(8, 128), swapped(56, 128), swapped(24, 256), swapped(136, 128)),
    *(swapped(8, 64, 2), swapped(8, 128, 8), swapped(24, 64, 3), swapped(40, 256, 4)),
    *(swapped(104, 64, 2), swapped(72, 128, 5), swapped(16, 64, 7), swapped(64, 64, 2, (1, 2))),
    *(swapped(160, 128, 2), swapped(200, 64, 3), swapped(152, 256, 2), swapped(104, 128, 4)),
    *(upright(64, 64, 6), upright(64, 128, 2), upright(128, 48, 4), upright(128, 128, 3)),
    *(upright(192, 96, 2), upright(256, 64, 8), upright(128, 128, 2, (2, 1))),
    *(upright(128, 64, 2, (2, 2)), upright(64, 96, 3, (1, 2))),
    *(upright(128, 128, 1, cluster) for cluster in ((4, 1), (1, 8), (4, 2), (2, 2))),
    *(upright(64, 64, 1, (8, 1)), upright(64, 256, 1, (2, 4)), upright(128, 208, 1, (2, 1))),
    *(swapped(32, 64, 1, (1, 4)), swapped(24, 128, 1, (4, 1)), swapped(64, 128, 1, (2, 4))),
)
def test_edges(pins):
    for m, n, k in edges(pins):
        check(Spec(), operands(m, n, k), **pins)


@each(swapped(8, 64, 2), swapped(24, 128), upright(128, 128, 1, (4, 1)))
def test_each_of_the_first_rows_and_of_the_last_columns(pins):
    for m, extra in enumerate((1, 7, 9, 15, 17, 31, 33, 47, 49), 1):
        n = 128 + extra
        check(Spec(), operands(m, n, 200), gap=16 + -n % 8, **pins)


@each(swapped(8, 64), swapped(40, 128, 2), upright(128, 64, 3))
def test_transposed_tensors_in_batches(pins):
    tensors = operands(56, 136, 264, (3,), (3,), a_order="col", b_order="row")
    check(Spec(out_layout="col"), tensors | {"c": rand(3, 56, 136, order="col")}, **pins)


@qgemm.epilogue
def along_rows(acc, bias: ql.PerColumn, weight: ql.PerRow, residual: ql.Tile):
    """`everything`, without the reductions that need whole strips."""
    z = acc + bias + ql.group_index() + ql.row_index() * 0.001
    gate, up = ql.split_halves(z)
    y = gate * up * weight + residual
    return z, y, ql.logsumexp(y * 0.1, axis=1), ql.sum(z * z, axis=1)


def demanding(pins):
    return along_rows if pins["tile"][0] % 16 else everything


@each(swapped(8, 64), swapped(24, 128, 3), swapped(48, 64, 4), upright(128, 128, 2))
def test_halves_tiles_and_reductions(pins):
    for m, n in [(1, 16), (9, 176), (41, 336), (150, 80)]:
        tensors = everything_for(operands(m, n, 200, (2,), (2,)), (2, m), 2, n)
        check(Spec(epilogue=demanding(pins)), tensors, **pins)


@pytest.mark.parametrize("gather", [False, True])
@each(swapped(8, 64), swapped(24, 128, 2), swapped(32, 64, 8), upright(128, 128, 3))
def test_ragged_rows(pins, gather):
    for sizes in (GROUPS, [0] * len(GROUPS)):
        tensors = ragged_m(sizes, n=176, before=9, after=39, gather=gather)
        tensors = everything_for(tensors, (sum(sizes) + 48,), len(sizes), 176)
        check(Spec(varlen="m", gather=gather, epilogue=demanding(pins)), tensors, **pins)


@each(swapped(40, 64, 2), swapped(56, 128, 8))
def test_groups_that_end_before_some_parts_rows(pins):
    """Without an epilogue, each part of a cluster finishes its own strips of the tile."""
    check(Spec(varlen="m"), ragged_m(GROUPS, n=176, before=9, after=39), **pins)


@each(swapped(8, 128, 4), swapped(40, 64), upright(64, 64, 2), upright(128, 64, 1, (4, 1)))
def test_masked_rows_and_those_that_no_group_owns(pins):
    tensors = operands(140, 152, 264, (len(GROUPS),), (len(GROUPS),)) | {"counts": ints(GROUPS)}
    for group, count in enumerate(GROUPS):
        tensors["a"][group, count:] = torch.nan
    check_allocated(Spec(varlen="masked", epilogue=epilogues.swiglu), tensors, **pins)


@each(swapped(8, 64), swapped(24, 128, 3), upright(64, 64, 2))
def test_scatter(pins):
    tensors, rows = ragged_m(GROUPS, n=152), sum(GROUPS)
    tensors["out_index"] = torch.randperm(rows + 20, device=DEVICE)[:rows].int()
    check(Spec(varlen="m", scatter=True), tensors, out_rows=rows + 20, **pins)


@each(swapped(8, 128), swapped(40, 64, 2))
def test_gathered_rows(pins):
    check(Spec(gather=True), operands(50, 152, 328) | {"a_index": indices(91, 50)}, **pins)


@each(upright(128, 128, 2), upright(64, 64, 4))
def test_symmetric(pins):
    a = rand(2, 264, 200, scale=0.3)
    check(Spec(symmetric=True), {"a": a, "b": a.mT}, **pins)


@each(swapped(8, 64, 2), swapped(24, 128))
def test_in_place(pins):
    """A strip loads rows of the next tile, which another CTA is writing."""
    c = rand(75, 264, dtype=torch.float32)
    tensors = operands(75, 264, 200) | {"c": c, "out": c}
    expected = tensors["a"].double() @ tensors["b"].double() + c
    assert_close(run(Spec(), tensors, **pins), expected)


@qgemm.epilogue
def weighted(acc, weights: ql.Tile):
    return acc * weights


def test_a_column_major_tile_of_bytes():
    """A tile of 24 rows starts 8 bytes past where TMA can begin a line."""
    weights = rand(80, 136, scale=9, dtype=torch.int8, order="col")
    check(Spec(epilogue=weighted), operands(80, 136, 72) | {"weights": weights}, **swapped(24, 64))


@pytest.mark.parametrize(
    ("kind", "element", "axis", "pins"),
    [
        ("1x128", E4M3, 1, swapped(8, 128, 3)),
        ("mx", "e2m1", 1, swapped(24, 64)),
        ("mx", E4M3, 1, upright(128, 128, 2)),
        ("mx", E4M3, 0, swapped(64, 64)),
        ("1x128", E4M3, 0, swapped(128, 128)),
        ("nvfp4", "e2m1", 0, upright(64, 64, 2)),
    ],
    ids=name,
)
def test_a_blocks_maximum_is_of_its_own_elements(kind, element, axis, pins):
    how = {"kind": kind, "element": element, "axis": axis, "gated": False}
    for m, n in [(8, 40), (136, 168)]:  # small integers, so that the sums are exact
        tensors = {name: x.sign() for name, x in operands(m, n, 200).items()}
        spec, on_cpu = Spec(epilogue=requantized), {name: x.cpu() for name, x in tensors.items()}
        ours = [x.cpu() for x in run(spec, tensors | how, **pins)]
        wanted = qgemm.reference(spec, on_cpu | how)
        torch.testing.assert_close(ours[1].float(), wanted[1].float(), rtol=1e-6, atol=0)
        actual, expected = (
            qgemm.dequantize(*pair, kind, element, axis=axis).float() for pair in (ours, wanted)
        )
        assert (actual - expected).norm() < 0.08 * expected.norm()  # a tie may round either way


@pytest.mark.parametrize(
    ("formats", "mode", "pins"),
    [
        ("fp8 blocks", "dense", swapped(8, 64, 8)),
        ("fp8 blocks", "masked", swapped(24, 128, 2)),
        ("fp8 blocks", "gather m", swapped(40, 64)),
        ("fp8 blocks", "m", upright(128, 128, 4)),
        ("fp8 blocks", "dense", upright(128, 128, 1, (4, 2))),
        ("fp8 rows", "batched", swapped(56, 64, 3)),
        ("fp8 channel", "dense", swapped(104, 64, 2)),
        ("int8 channel", "m", swapped(24, 64, 4)),
        ("int8 blocks", "dense", swapped(8, 128)),
        ("tf32", "dense", swapped(40, 64, 6)),
        ("mxfp8", "m", upright(128, 64, 8)),
        ("bf16 by mxfp4", "dense", swapped(8, 64)),
        ("bf16 by mxfp4", "dense", swapped(8, 128, 4)),
        ("bf16 by mxfp4", "gather m", swapped(24, 64, 2)),
        ("bf16 by mxfp4", "masked", swapped(40, 256, 3)),
        ("fp16 by nvfp4", "m", swapped(8, 64, 8)),
        ("fp16 by int8", "batched", swapped(24, 64)),
        ("bf16 by fp8 blocks", "dense", swapped(8, 64)),
    ],
    ids=name,
)
def test_formats(formats, mode, pins):
    """The first K leaves the last parts of a split with nothing but zeros."""
    for k in (256, 1152):
        check_scaled(formats, mode, pins=pins, m=21 if mode == "dense" else 331, n=296, k=k)


def test_blocked_scales_and_halves():
    spec, extra = {"epilogue": epilogues.swiglu}, {"halves": True}
    check_scaled("bf16 by mxfp4", "dense", spec, extra, swapped(8, 128, 4), m=13, blocked=True)


@pytest.mark.runtime
@each(swapped(8, 64, 2), swapped(72, 128, 5), upright(128, 128, 2, (2, 1)))
def test_a_chain_in_a_graph_repeats_its_bits(pins):
    """Each launch begins while the one before it, whose result it reads, is still running."""
    x, w = operands(70, 1024, 1024).values()
    plan = qgemm.plan(Spec(), {"a": x, "b": w}, **pins)
    expected = x
    for _ in range(6):
        expected = qgemm.matmul(plan.problem.spec, {"a": expected, "b": w}, plan=plan)
        torch.cuda.synchronize()
    kernel, graph, result = qgemm.compile(plan), torch.cuda.CUDAGraph(), x
    with torch.cuda.graph(graph):
        for _ in range(6):
            result = kernel({"a": result, "b": w})
    for _ in range(20):
        result.fill_(torch.nan)
        graph.replay()
        assert torch.equal(result, expected)


@pytest.mark.runtime
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("family", ["cluster-k/", "half-strip/"])
def test_memcheck_is_clean(family, capsys):
    status = main(["stress", "sanitize", "--tool", "memcheck", family])
    text = capsys.readouterr().out
    assert status == 0 and f"memcheck {family}" in text, text
