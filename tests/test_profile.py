"""The profiler's host side, on recordings that are written here, and the builds that record."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import meta
from test_page import Page

import qgemm
from qgemm import Spec
from qgemm.cli import main
from qgemm.planner.config import timeline as layout
from qgemm.profiling.recorder import profiled
from qgemm.profiling.timeline import Recording, Timeline, clock_ghz
from qgemm.testing.families import families

FULL, FREE = "wait: full stage", "wait: free stage"
SQUARE = {"a": meta(4096, 4096), "b": meta(4096, 4096).T}
PINS = {"tile": (128, 128), "cluster": (1, 1), "scheduler": "static", "split_k": 1, "max_sms": 2}
GHZ = 1.0  # so a tick is 2 ns
BUSY = [("setup", -400, -200), (FULL, 0, 100), ("mainloop", 0, 900), ("epilogue", 900, 1000)]


def plan_of(spec=None, target="h100", **pins):
    return qgemm.plan(spec or Spec(), SQUARE, target, **PINS | {"schedule": "cooperative"} | pins)


def record(plan, spans_of, timer=10**6, clock=12_345, lifetime=lambda cta: (-400, 1000)):
    """`spans_of(cta, role, warp)` gives spans in ns from the last launch's end, as they end."""
    warps, activities = layout.tracked_warps(plan.config), layout.activities(plan.config)
    ctas = min(plan.clusters * plan.config.cluster_size, layout.MAX_CTAS)
    tracks = {(c, w): spans_of(c, role, w) for c in range(ctas) for w, role in warps.items()}
    length = min(2 + max(map(len, tracks.values())), layout.TRACK_RECORDS)
    words, previous = (np.zeros((ctas, len(warps), n, 4), np.int64) for n in (length, 2))
    for (cta, warp), spans in tracks.items():
        track, (start, end) = words[cta, list(warps).index(warp)], lifetime(cta)
        zero = clock + 1_000_003 * cta  # each SM has a clock of its own
        track[0, :3] = timer + start, zero + start // 2, cta % plan.max_sms
        track[1, :3] = timer + end, zero + end // 2, len(spans)
        for row, (name, first, last) in zip(track[2:], spans, strict=False):
            row[:3] = activities.index(name), zero + first // 2, zero + last // 2
    previous[:, :, 1, 0], previous[-1, -1, 1, 0] = timer - 700, timer
    return Recording(words.astype(np.int32), previous.astype(np.int32))


def consumers(spans):
    return lambda cta, role, warp: spans if role == "consumer" else []


def profile_of(plan, spans_of, **how):
    return qgemm.Profile(plan, Timeline(plan, record(plan, spans_of, **how), GHZ))


@pytest.mark.parametrize("wrap", [10**6, 2**31 - 200, 2**32 - 200, 2**31 + 100, 100])
def test_a_wait_counts_in_place_of_the_span_round_it_wherever_the_clocks_wrap(wrap):
    plan = plan_of()
    recording = record(plan, consumers(BUSY), timer=wrap, clock=wrap)
    assert clock_ghz([recording], plan) == pytest.approx(GHZ)
    profile = qgemm.Profile(plan, Timeline(plan, recording, GHZ))
    assert profile.duration_us == 1.0 and profile.complete
    assert profile.shares["consumer"] == {"mainloop": 0.8, FULL: 0.1, "epilogue": 0.1}
    assert profile.causes == pytest.approx({"mainloop": 0.8, "loads": 0.1, "epilogue": 0.1})
    assert "80% mainloop" in str(profile) and "Bound by: mainloop" in str(profile)


@pytest.mark.parametrize(
    ("spans", "bound", "words"),
    [
        ([(FULL, 0, 700), ("mainloop", 0, 1000)], "loads", "TB/s"),
        ([("mainloop", 0, 300), ("epilogue", 300, 1000)], "epilogue", 'schedule="pingpong"'),
        ([("mainloop", 0, 300), ("split-K", 300, 1000)], "split-K", "fewer parts"),
        ([("wait: previous kernel", -400, 800), ("mainloop", 800, 1000)], "launch", "constant_b"),
    ],
)
def test_the_verdict_names_what_takes_longest(spans, bound, words):
    profile = profile_of(plan_of(), consumers(spans))
    assert profile.bound == bound and words in " ".join(str(profile).split())


def test_an_epilogue_beside_the_other_groups_mainloop_costs_nothing():
    turns = {
        4: [("mainloop", 0, 500), ("epilogue", 500, 1000)],
        8: [("epilogue", 0, 500), ("mainloop", 500, 1000)],
    }
    profile = profile_of(plan_of(schedule="pingpong"), lambda cta, role, warp: turns.get(warp, []))
    assert profile.shares["consumer"]["epilogue"] == 0.5 and profile.causes == {"mainloop": 1.0}


def test_an_sm_that_starts_late_or_ends_early_is_idle():
    lifetimes = [(0, 1000), (100, 200)]
    profile = profile_of(
        plan_of(),
        lambda cta, role, warp: [("mainloop", *lifetimes[cta])] * (role == "consumer"),
        lifetime=lifetimes.__getitem__,
    )
    assert profile.shares["consumer"] == {"mainloop": 0.55, "idle": 0.45}
    assert profile.causes == pytest.approx({"mainloop": 0.55, "tail": 0.4, "launch": 0.05})


def long_profile(waits):
    spans = [*((FULL, 1000 * i, 1000 * i + 800) for i in range(waits)), ("mainloop", 0, 10**7)]
    return profile_of(plan_of(), consumers(spans), lifetime=lambda cta: (0, 10**7))


def test_a_full_track_says_so_and_keeps_its_verdict():
    profile = long_profile(10_000)
    assert not profile.complete and f"{4 * (10_001 - 4094):,} spans were dropped" in str(profile)
    assert profile.shares["consumer"]["not recorded"] == pytest.approx(0.59, abs=0.01)
    assert profile.causes == pytest.approx({"loads": 0.8, "mainloop": 0.2}, abs=0.01)
    assert "were dropped" in Page(profile.to_html()).text and len(profile.to_html()) < 60_000


def test_ctas_past_the_last_that_records_are_counted():
    profile = profile_of(plan_of(scheduler="one_tile", max_sms=None), consumers(BUSY))
    assert not profile.complete and f"{32 * 32 - 264} CTAs were dropped" in str(profile)


def test_a_cancelled_cta_is_not_a_dropped_one():
    plan = plan_of(target="b200", scheduler="clc", schedule=None, max_sms=None)
    recording = record(plan, consumers(BUSY))
    recording.words[148:], recording.previous[:100] = 0, 0
    profile = qgemm.Profile(plan, Timeline(plan, recording, GHZ))
    assert profile.complete and profile.duration_us == 1.0 and "on 148 SMs" in str(profile)


def test_the_page_stands_alone_and_users_text_stays_text():
    def function(acc):
        return acc

    function.__name__ = "</pre><script>alert(1)</script>{{ 6 * 7 }}"
    plan = plan_of(Spec(epilogue=qgemm.epilogue(function)))
    page = Page(profile_of(plan, consumers(BUSY))._repr_html_())
    assert not page.tags & {"script", "link", "img"} and function.__name__ in page.text
    assert all(f"{role}, warp {w}" in page.text for w, role in [(1, "loader"), (8, "consumer")])
    # 1,150 ns are drawn on 720 pixels, so the epilogue's 100 are the last 63.
    assert ("d", "M657 0h63") in page.attributes


def test_the_trace_has_every_span_with_the_outer_one_first():
    events = json.loads(profile_of(plan_of(), consumers(BUSY)).to_chrome_trace())["traceEvents"]
    threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert len(threads) == 2 * len(layout.tracked_warps(plan_of().config))
    tid = next(tid for tid, name in threads.items() if name == "consumer, warp 4")
    spans = [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["tid"] == tid]
    wanted = [("setup", 0, 0.2), ("mainloop", 0.4, 0.9), (FULL, 0.4, 0.1), ("epilogue", 1.3, 0.1)]
    assert spans == wanted


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tensors_off_the_gpu_are_refused(device):
    x = torch.zeros(8, 8, device=device)
    with pytest.raises(qgemm.DeviceError, match=f"a is on {device}; profiling"):
        qgemm.profile(Spec(), {"a": x, "b": x})


@pytest.mark.parametrize(("m", "reason"), [(0, "is empty"), (2**25, "clocks wrap")])
def test_a_product_that_cannot_be_recorded_is_refused(m, reason):
    with pytest.raises(qgemm.SpecError, match=reason):
        profiled(qgemm.plan(Spec(), SQUARE | {"a": meta(m, 4096)}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_command_says_that_it_needs_a_gpu(capsys):
    assert main(["profile", "--m", "8", "--n", "8", "--k", "8"]) == 1
    assert "profiling runs the kernel, but" in capsys.readouterr().err


def reads_clocks(plan):
    return bool(re.search(r"%clock|%globaltimer", qgemm.compile(plan).ptx))


@pytest.mark.parametrize("target", ["h100", "b200", "rtx5090"])
@pytest.mark.sampled(1)
def test_only_a_profiled_build_reads_a_clock(target):
    """The tile is too small for its loads to be paced."""
    plan = qgemm.plan(Spec(), SQUARE, target, tile=(128, 64), split_k=2)
    assert not reads_clocks(plan) and reads_clocks(profiled(plan))


@pytest.mark.parametrize(
    ("target", "name", "pins"),
    [
        ("h100", "decode/bf16", {"cluster_k": 4}),
        ("h100", "format/fp8-blocks-gather", {}),
        ("h100", "decode/bf16-by-mxfp4-ragged-m", {}),
        ("b200", "format/bf16-by-mxfp4", {}),
        ("rtx5090", "epilogue/reductions", {}),
    ],
)
@pytest.mark.sampled(2)
def test_every_role_can_record(target, name, pins):
    (subject,) = families(target, [name])
    assert reads_clocks(profiled(replace(subject, pins=pins).plan))
