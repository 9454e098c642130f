"""The Blackwell backends on Hopper. `--backend` runs the other GPU tests through them too."""

import harness
import pytest
from groups import GROUPINGS, ragged_k, ragged_m
from harness import check, operands
from scaled import MX_PAIRS, check_scaled

from qgemm import Spec, epilogues
from qgemm.runtime import cache

pytestmark = [pytest.mark.gpu, pytest.mark.own_backend]

FEW_SMS = {"max_sms": 4}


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
        check_scaled(formats, "dense", pins=FEW_SMS | {"tile": (128, 32)}, k=k, m=200, n=72)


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
    check_scaled(formats, mode, *gated, pins=FEW_SMS | {"tile": (128, 64)}, blocked=blocked)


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
