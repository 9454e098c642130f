"""The Blackwell backends on Hopper. `--backend` runs the other GPU tests through them too."""

import harness
import pytest
from groups import GROUPINGS, ragged_k, ragged_m
from harness import check, operands
from scaled import MX_PAIRS, check_scaled

import qgemm
from qgemm import Spec, epilogues
from qgemm.runtime import cache

pytestmark = [pytest.mark.gpu, pytest.mark.own_backend]

FEW_SMS = {"max_sms": 4}
AS_GIVEN = FEW_SMS | {"tiled_scales": ""}


@pytest.fixture(params=["sm100", "sm120"])
def arch(request):
    with harness.through(request.param):
        yield request.param
        if request.param == "sm100" and harness.DEVICE == "cuda":
            from doubles.tensor_memory import scratch

            assert not scratch().locks.any(), "a CTA kept its tensor memory"


def only(name):
    return pytest.mark.parametrize("arch", [name], indirect=True)


@only("sm100")
@pytest.mark.parametrize(
    ("tile", "cluster", "scheduler"),
    [
        ((128, 256), (1, 1), "static"),
        ((128, 48), (2, 2), "dynamic"),
        ((128, 128), (1, 2), "clc"),
        ((256, 256), (2, 1), "static"),
        ((256, 80), (2, 2), "clc"),
    ],
    ids=str,
)
@pytest.mark.parametrize(("a_order", "b_order"), [("row", "col"), ("col", "row")])
def test_ctas_pairs_and_schedulers(arch, tile, cluster, scheduler, a_order, b_order):
    m, most = (9000, None) if scheduler == "clc" else (1100, 4)
    tensors = operands(m, 600, 200, a_order=a_order, b_order=b_order)
    check(Spec(), tensors, tile=tile, cluster=cluster, scheduler=scheduler, max_sms=most)


@only("sm100")
@pytest.mark.parametrize("varlen", ["m", "k"])
def test_launch_control_may_hand_out_ids_in_any_order(arch, varlen):
    sizes = [70, 0, 300] * 30 + [2500]
    tensors = (ragged_m if varlen == "m" else ragged_k)(sizes, gather=True)
    check(Spec(varlen=varlen, gather=True), tensors, tile=(256, 64), scheduler="clc")


@only("sm100")
@pytest.mark.parametrize(
    ("formats", "mode"),
    [
        ("fp8 blocks", "gather m"),
        ("int8 channel", "masked"),
        ("bf16 by mxfp4", "m"),
        ("mxfp6", "m"),
    ],
)
def test_pairs_with_scales(arch, formats, mode):
    check_scaled(formats, mode, pins=FEW_SMS | {"tile": (256, 160)})


@only("sm120")
@pytest.mark.parametrize(
    ("schedule", "tile"), [("pingpong", (128, 128)), ("cooperative", (128, 80))]
)
def test_warp_mma(arch, schedule, tile):
    pins = FEW_SMS | {"schedule": schedule, "tile": tile}
    check(Spec(), operands(1100, 600, 200), **pins)
    check(Spec(varlen="k", gather=True), ragged_k(GROUPINGS[0], gather=True), **pins)


@pytest.mark.parametrize(
    ("formats", "mode", "rows", "pins"),
    [
        ("bf16", "batched", 16, FEW_SMS),
        ("bf16", "gather m", 48, {"cluster_k": 3}),
        ("int8 channel", "masked", 32, FEW_SMS | {"split_k": 2}),
        ("fp8 blocks", "m", 32, FEW_SMS),
        ("nvfp4", "m", 16, FEW_SMS),
        ("mxfp8 by mxfp4", "gather m", 64, FEW_SMS),
        ("bf16 by mxfp4", "m", 16, FEW_SMS),
        ("fp16 by nvfp4", "gather m", 48, {"cluster_k": 2}),
        ("fp16 by int8", "masked", 64, FEW_SMS | {"split_k": "stream"}),
    ],
)
def test_swapped_tiles(arch, formats, mode, rows, pins):
    """At 1536, the scales of a narrow B come with its stages; at 332, threads fetch them."""
    for k in (332, 1536) if formats == "bf16 by mxfp4" else (640,):
        check_scaled(formats, mode, pins=pins | {"tile": (rows, 128), "swap_ab": True}, k=k)


@pytest.mark.parametrize("formats", MX_PAIRS)
def test_every_pair_of_mx_formats(arch, formats):
    for k in (332, 640):
        check_scaled(formats, "dense", pins=AS_GIVEN | {"tile": (128, 32)}, k=k, m=200, n=72)


@pytest.mark.parametrize("formats", ["nvfp4", "e2m1 by e2m1", "e4m3 by e2m3"])
def test_blocked_scales_come_by_tma(arch, formats):
    shape = (
        {"tile": (256, 256)} if arch == "sm100" else {"tile": (128, 128), "schedule": "cooperative"}
    )
    check_scaled(formats, "batched", pins=FEW_SMS | shape, k=640, blocked=True)


@pytest.mark.parametrize(
    ("formats", "mode", "blocked"),
    [
        ("e2m1 by e2m1", "k", False),
        ("nvfp4", "k", True),
        ("e3m2 by e4m3", "gather m", True),
        ("e2m1 by e5m2", "gather m", False),
        ("e2m3 by e2m1", "masked", False),
        ("nvfp4", "gather m", False),
    ],
)
def test_block_scales_in_other_modes(arch, formats, mode, blocked):
    gated = {"epilogue": epilogues.swiglu}, {"halves": True}
    check_scaled(formats, mode, *gated, pins=AS_GIVEN | {"tile": (128, 64)}, blocked=blocked)


def checked_plan(*product, pins, **sizes):
    spec, tensors = check_scaled(*product, pins=pins, **sizes)
    return qgemm.plan(spec, tensors, harness.TARGET, **pins)


@only("sm100")
@pytest.mark.parametrize(
    ("formats", "mode", "across", "pins"),
    [
        ("fp8 tensor", "dense", "ab", {"tile": (128, 256), "cluster": (2, 2)}),
        ("fp8 channel", "batched", "ab", {"tile": (128, 48), "cluster": (2, 1)}),
        ("fp8 blocks", "m", "b", {"tile": (256, 64)}),
        ("fp8 rows", "k", "ab", {"tile": (128, 64), "split_k": 2}),
        ("fp8", "gather k", "ab", {"tile": (256, 128)}),
        ("fp8", "batched", "ab", {"tile": (48, 128), "swap_ab": True}),
        ("int8 channel", "gather m", "b", {"tile": (256, 160)}),
        ("int8 blocks", "k", "ab", {"tile": (128, 96), "cluster": (1, 2)}),
        ("mxfp8", "k", "ab", {"tile": (256, 256), "tiled_scales": "ab"}),
        ("mxfp8", "k", "ab", {"tile": (128, 64), "tiled_scales": ""}),
        ("mxfp8", "masked", "b", {"tile": (32, 128), "swap_ab": True}),
        ("mxfp8 by mxfp4", "dense", "a", {"tile": (256, 128)}),
    ],
    ids=str,
)
def test_bytes_are_read_across_k(arch, formats, mode, across, pins):
    """The widths give every swizzle, and none."""
    plan = checked_plan(formats, mode, pins=FEW_SMS | pins, across=across)
    assert plan.problem.desc.transposed_operands == across
    assert not {copy.name for copy in plan.problem.copies} & {*across}


@only("sm100")
@pytest.mark.parametrize(("n", "transposed"), [(288, "ab"), (272, "a")])
def test_halves_of_bytes_are_read_across_k_if_aligned(arch, n, transposed):
    gated, pins = ({"epilogue": epilogues.swiglu}, {"halves": True}), FEW_SMS | {"tile": (256, 64)}
    plan = checked_plan("fp8 tensor", "dense", *gated, pins=pins, across="ab", n=n)
    assert plan.problem.desc.transposed_operands == transposed


@only("sm100")
def test_a_ragged_k_of_bytes_is_transposed_and_not_spread(arch):
    plan = checked_plan("fp8 rows", "k", pins=FEW_SMS | {"tile": (128, 64)})
    assert [copy.rearrangement for copy in plan.problem.copies] == ["none", "none"]


@pytest.mark.parametrize(
    ("formats", "mode", "blocked", "k", "copied"),
    [
        ("nvfp4", "dense", False, 332, "ab"),
        ("mxfp8", "batched", True, 332, "ab"),
        ("e2m1 by e2m1", "masked", False, 640, "ab"),
        ("mxfp8", "m", False, 332, "ab"),
        ("nvfp4", "m", True, 332, "ab"),
        ("nvfp4", "m", True, 640, ""),
        ("mxfp8 by mxfp4", "gather m", False, 640, "ab"),
        ("nvfp4", "gather m", True, 640, "a"),
        ("e2m1 by e2m1", "k", False, 332, "ab"),
        ("nvfp4", "k", True, 332, "ab"),
        ("mxfp6", "k", True, 332, "ab"),
    ],
)
def test_tiled_scales_come_by_tma(arch, formats, mode, blocked, k, copied):
    pins = FEW_SMS | {"tile": (256 if arch == "sm100" else 128, 128), "tiled_scales": "ab"}
    plan = checked_plan(formats, mode, pins=pins | {"swap_ab": False}, blocked=blocked, k=k)
    assert all(load.by == "tma" for load in plan.config.microscale_loads)
    assert "".join(x.name[0] for x in plan.problem.copies if "scale" in x.name) == copied


@only("sm100")
@pytest.mark.parametrize(
    ("formats", "mode", "blocked", "shape"),
    [
        ("nvfp4", "gather m", False, {"tile": (256, 256)}),
        ("mxfp8", "batched", True, {"tile": (128, 256), "cluster": (1, 2)}),
        ("e2m1 by e2m1", "k", False, {"tile": (256, 256)}),
    ],
    ids=str,
)
def test_the_scales_of_each_half_come_by_tma(arch, formats, mode, blocked, shape):
    gated, pins = ({"epilogue": epilogues.swiglu}, {"halves": True}), {"tiled_scales": "ab"}
    sizes = {"blocked": blocked, "n": 768, "k": 640}
    plan = checked_plan(formats, mode, *gated, pins=FEW_SMS | shape | pins, **sizes)
    assert [(x.by, x.boxes) for x in plan.config.microscale_loads] == [("tma", 1), ("tma", 2)]


@pytest.mark.parametrize(
    ("formats", "mode", "blocked", "shape"),
    [
        ("nvfp4", "m", True, {"tile": (32, 128), "swap_ab": True}),
        ("mxfp8", "gather m", False, {"tile": (48, 128), "swap_ab": True}),
        ("e2m1 by e2m1", "k", False, {"tile": (128, 64), "split_k": 2}),
    ],
    ids=str,
)
def test_threads_copy_tiled_scales_that_a_tile_cuts(arch, formats, mode, blocked, shape):
    gated, pins = ({"epilogue": epilogues.swiglu}, {"halves": True}), {"tiled_scales": "ab"}
    plan = checked_plan(formats, mode, *gated, pins=FEW_SMS | shape | pins, blocked=blocked, k=640)
    assert "a" in plan.problem.desc.tiled_scales and plan.config.microscale_loads[1].by == "copy"


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    """Keeps a faulty kernel out of the caches, which know nothing of the fault."""
    monkeypatch.setenv("QGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_launchers", {})
    return monkeypatch


@only("sm100")
@pytest.mark.runtime
def test_a_dropped_wait_is_caught(arch, faulty):
    from qgemm.backends.sm100.mainloop import DrainingMainloop

    def without_the_wait(self, *arguments, original=DrainingMainloop.__init__, **keywords):
        original(self, *arguments, **keywords)
        self._pipeline.wait_until_full = lambda state: None

    faulty.setattr(DrainingMainloop, "__init__", without_the_wait)
    with pytest.raises(AssertionError, match=r"values are wrong"):  # one tile each: no hang
        check(Spec(), operands(256, 128, 256), tile=(128, 64), cluster=(1, 1), split_k=1)


@only("sm100")
@pytest.mark.runtime
def test_a_wrong_stage_index_is_caught(arch, faulty):
    from qgemm.backends.sm100.issuer import Issuer

    multiply = Issuer._multiply
    faulty.setattr(Issuer, "_multiply", lambda self, stage, *rest: multiply(self, stage & 2, *rest))
    with pytest.raises(AssertionError, match=r"values are wrong"):
        check(Spec(), operands(256, 128, 256), tile=(128, 64), cluster=(1, 1), split_k=1)


@only("sm120")
@pytest.mark.runtime
def test_a_wrong_scale_lane_is_caught(arch, faulty):
    from qgemm.backends.sm120.fragments import Scales

    def from_the_next_lane(self, block, original=Scales.of_block):
        return [scale._replace(thread=scale.thread ^ 1) for scale in original(self, block)]

    faulty.setattr(Scales, "of_block", from_the_next_lane)
    with pytest.raises(AssertionError, match=r"values are wrong"):
        check_scaled("nvfp4", "dense", pins={"tile": (128, 32)})
