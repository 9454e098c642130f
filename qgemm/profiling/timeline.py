"""Decodes what a profiled kernel recorded. `planner/config/timeline.py` has the layout."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qgemm.planner.config import timeline as layout
from qgemm.planner.config.kernel import KernelConfig
from qgemm.planner.plan import Plan

Words = NDArray[np.int32]  # CTAs, tracks, records and their four words
Ints = NDArray[np.int64]

OTHER, WORK, UNRECORDED = "other", "work", "not recorded"
IDLE = "idle"  # not yet started, or finished
FREE_STAGE, FULL_STAGE = (layout.waiting_for(state, "stage") for state in ("free", "full"))
_MAIN_WORK = {"loader": layout.LOAD, "consumer": layout.MAINLOOP}
# Between their spans, these roles do odd jobs or wait to exit. The others record only their waits.
_BETWEEN_SPANS = dict.fromkeys((*_MAIN_WORK, "scheduler"), OTHER)
_CYCLES_PER_TICK = 2


class Steps(NamedTuple):
    """A label for each interval between two edges, which are in nanoseconds."""

    edges: Ints
    labels: Ints

    def at(self, times: Ints, outside: int) -> Ints:
        padded = np.concatenate([[outside], self.labels, [outside]])
        return padded[np.searchsorted(self.edges, times, side="right")]

    def totals(self, labels: int) -> NDArray[np.float64]:
        """Each label's nanoseconds after time zero."""
        return np.bincount(self.labels, np.diff(self.edges.clip(0)), labels).astype(np.float64)


class Track(NamedTuple):
    role: str
    warp: int
    spans: Ints  # rows of activity, start and end; waits lie within other spans
    steps: Steps  # the innermost activity at each time
    dropped: int

    @property
    def name(self) -> str:
        return f"{self.role}, warp {self.warp}"


class Cta(NamedTuple):
    number: int
    sm: int
    tracks: list[Track]

    @property
    def start(self) -> int:
        return min(int(track.steps.edges[0]) for track in self.tracks)

    @property
    def end(self) -> int:
        return max(int(track.steps.edges[-1]) for track in self.tracks)


def _since(later: Words, earlier: Words) -> Ints:
    """Both clocks wrap at 32 bits, and so does this subtraction."""
    return np.subtract(later, earlier, dtype=np.int32).astype(np.int64)


class Recording(NamedTuple):
    """Of one launch, with the headers of the launch before it."""

    words: Words
    previous: Words

    @property
    def period_ns(self) -> int:
        """From the end of the launch before to the end of this one."""
        ends = _since(_headers(self.words)[:, :, 1, 0], self.previous_end)
        return max(int(ends.max()), 1)

    @property
    def previous_end(self) -> Words:
        ends = _headers(self.previous)[:, :, 1, 0].ravel()
        return ends[_since(ends, ends[0]).argmax()]


def _ran(words: Words) -> Ints:
    """Under cluster launch control, most CTAs are cancelled and write nothing."""
    return np.flatnonzero(words[:, 0, : layout.HEADER_RECORDS].any(axis=(1, 2)))


def _headers(words: Words) -> Words:
    return words[_ran(words), :, : layout.HEADER_RECORDS]


def clock_ghz(recordings: Sequence[Recording], plan: Plan) -> float:
    """Over several launches, since some GPUs' global timer steps only once a microsecond."""
    headers = np.concatenate([_headers(recording.words) for recording in recordings])
    ns, ticks = _since(headers[:, :, 1, :2], headers[:, :, 0, :2]).sum(axis=(0, 1))
    return float(_CYCLES_PER_TICK * ticks / ns) if ns else plan.target.cycles_per_us / 1e3


class Timeline:
    """Every recorded warp of one launch. Time zero is the end of the launch before."""

    def __init__(self, plan: Plan, recording: Recording, ghz: float) -> None:
        self.config: KernelConfig = plan.config
        self.activities = [*layout.activities(plan.config), OTHER, WORK, UNRECORDED, IDLE]
        self.ghz, self.period_ns = ghz, recording.period_ns
        self._is_wait = np.array([name.startswith("wait") for name in self.activities])
        words, zero = recording.words, recording.previous_end
        launched = plan.clusters * plan.config.cluster_size
        self.dropped_ctas = 0 if plan.scheduler == "clc" else launched - len(words)
        if self.dropped_ctas:  # the launch before ended later than its records tell
            starts = _headers(words)[:, 0, 0, 0]
            zero = starts[_since(starts, starts[0]).argmin()]
        self.ctas = [self._cta(int(number), words[number], zero) for number in _ran(words)]

    @cached_property
    def end(self) -> int:
        return max(1, *(cta.end for cta in self.ctas))

    @cached_property
    def sms(self) -> int:
        return len({cta.sm for cta in self.ctas})

    @property
    def dropped_spans(self) -> int:
        return sum(track.dropped for cta in self.ctas for track in cta.tracks)

    def spread(self, count: int) -> list[Cta]:
        """At most `count` CTAs, at even ranks from the last to finish to the first."""
        ranked = sorted(self.ctas, key=lambda cta: -cta.end)
        ranks = np.linspace(0, len(ranked) - 1, min(count, len(ranked)))
        return [ranked[round(rank)] for rank in ranks]

    def shares(self, steps: Sequence[Steps], names: Sequence[str]) -> dict[str, float]:
        """Of the time of the SMs in use, largest first. The last name takes what no step covers."""
        totals = np.sum([each.totals(len(names)) for each in steps], axis=0)
        available = self.end * self.sms * len(steps) / len(self.ctas)
        totals[-1] += max(available - totals.sum(), 0)
        order = np.argsort(-totals, kind="stable")
        return {names[i]: float(totals[i] / totals.sum()) for i in order if totals[i]}

    def _cta(self, number: int, words: Words, zero: Words) -> Cta:
        """The global timer places a CTA, and its SM's finer clock places all within it."""
        timer, clock, sm = words[0, 0, :3]

        def in_ns(ticks: Words) -> Ints:
            elapsed = np.rint(_since(ticks, clock) * (_CYCLES_PER_TICK / self.ghz))
            return _since(timer, zero) + elapsed.astype(np.int64)

        tracks, warps = [], layout.tracked_warps(self.config)
        for (warp, role), records in zip(warps.items(), words, strict=True):
            count = int(records[1, 2])
            kept = records[layout.HEADER_RECORDS :][:count]
            spans = np.column_stack([kept[:, 0], in_ns(kept[:, 1:3])])
            if dropped := count - len(kept):
                spans = self._cut_short(role, spans, in_ns(records[1, 1]))
            steps = self._flattened(role, spans, in_ns(records[: layout.HEADER_RECORDS, 1]))
            tracks.append(Track(role, warp, spans, steps, dropped))
        return Cta(number, int(sm), tracks)

    def _cut_short(self, role: str, spans: Ints, end: Ints) -> Ints:
        """A span is written as it ends, so a full track lacks the one round its last waits."""
        number, last = self.activities.index, spans[-1, 2]
        added = [[number(UNRECORDED), last, end]]
        others = np.flatnonzero(~np.isin(spans[:, 0], [number(FREE_STAGE), number(FULL_STAGE)]))
        waits = spans[others.max(initial=-1) + 1 :]
        if len(waits) and role in _MAIN_WORK:
            added.insert(0, [number(_MAIN_WORK[role]), waits[0, 1], last])
        return np.concatenate([spans, np.array(added)])

    def _flattened(self, role: str, spans: Ints, lifetime: Ints) -> Steps:
        edges = np.unique(np.concatenate([lifetime, spans[:, 1:].ravel()]))
        starts, waits = edges[:-1], self._is_wait[spans[:, 0]]
        labels = np.full(len(starts), self.activities.index(_BETWEEN_SPANS.get(role, WORK)))
        for level in (spans[~waits], spans[waits]):  # each is in order, with no overlaps
            if len(level):
                activity, start, end = level[np.searchsorted(level[:, 1], starts, "right") - 1].T
                labels = np.where((start <= starts) & (starts < end), activity, labels)
        return Steps(edges, labels)
