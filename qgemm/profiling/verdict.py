"""What holds each SM up at each moment, and so what bounds the kernel."""

from collections.abc import Iterator, Mapping

import numpy as np

from qgemm.planner.config import timeline as layout
from qgemm.planner.plan import Plan
from qgemm.profiling.timeline import FULL_STAGE, UNRECORDED, Cta, Steps, Timeline

MAINLOOP, LOADS, EPILOGUE, SPLIT_K = "mainloop", "loads", "epilogue", "split-K"
LAUNCH, TAIL = "launch", "tail"
# Where a CTA's warps differ, the earliest of these counts: an epilogue that runs beside another
# warpgroup's mainloop costs nothing.
CAUSES = (MAINLOOP, LOADS, UNRECORDED, EPILOGUE, SPLIT_K, LAUNCH, TAIL)
_CAUSE_OF = {
    ("consumer", layout.MAINLOOP): MAINLOOP,
    ("consumer", layout.waiting_for("full", "accumulator")): MAINLOOP,
    ("issuer", FULL_STAGE): MAINLOOP,  # it runs ahead of the tensor cores, so it always waits
    ("consumer", FULL_STAGE): LOADS,
    ("consumer", UNRECORDED): UNRECORDED,
    ("consumer", layout.EPILOGUE): EPILOGUE,
    ("consumer", layout.TRANSPOSE): EPILOGUE,
    ("consumer", layout.SPLIT_K): SPLIT_K,
}
_WORTH_A_WORD = 0.15  # of the time
_NEAR_THE_ROOF = 0.8
_FEW_ROWS = 64


def causes_of(timeline: Timeline, cta: Cta) -> Steps:
    """From the CTA's start. What is none of the others is the cost of a launch and its tiles."""
    tracks = [track for track in cta.tracks if track.role in ("consumer", "issuer")]
    edges = np.unique(np.concatenate([track.steps.edges for track in tracks]))
    causes = []
    for track in tracks:
        table = [CAUSES.index(_CAUSE_OF.get((track.role, x), LAUNCH)) for x in timeline.activities]
        causes.append(np.array(table)[track.steps.at(edges[:-1], outside=-1)])
    return Steps(edges, np.min(causes, axis=0))


def cause_shares(timeline: Timeline) -> dict[str, float]:
    """The time before an SM's first CTA is the launch's, and all other idle time the tail."""
    steps, begun = [], set()
    for cta in sorted(timeline.ctas, key=lambda cta: cta.start):
        edges, labels = causes_of(timeline, cta)
        if cta.sm not in begun and edges[0] > 0:
            edges, labels = np.insert(edges, 0, 0), np.insert(labels, 0, CAUSES.index(LAUNCH))
        steps.append(Steps(edges, labels))
        begun.add(cta.sm)
    shares = timeline.shares(steps, CAUSES)
    # The rest of a full track is taken to be like its recorded part.
    busy = {x: shares[x] for x in (MAINLOOP, LOADS, EPILOGUE, SPLIT_K) if x in shares}
    unknown = shares.pop(UNRECORDED, 0.0)
    shares |= {x: share * (1 + unknown / sum(busy.values())) for x, share in busy.items()}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def findings(plan: Plan, timeline: Timeline, shares: Mapping[str, float]) -> Iterator[str]:
    """The bound, and whatever else takes much of the time, each with what might help."""
    for rank, (cause, share) in enumerate(shares.items()):
        if rank == 0 or share >= _WORTH_A_WORD:
            yield f"{share:.0%} {cause}: {' '.join(_ADVICE[cause](plan, timeline))}"
    if timeline.sms < _NEAR_THE_ROOF * plan.max_sms:
        yield (
            f"Only {timeline.sms} of {plan.max_sms} SMs have work. A smaller tile, or a split of "
            "K, would use more."
        )


def _memory_rate(plan: Plan, timeline: Timeline) -> float:
    """In bytes a microsecond."""
    return plan.estimate.hbm_bytes * 1e3 / timeline.period_ns


def _mainloop(plan: Plan, timeline: Timeline) -> Iterator[str]:
    if "issuer" in plan.config.role:
        yield "the tensor cores run on their own here, so the clocks cannot tell their time from"
        yield f"that of the loads. The planner expects this bound: {plan.estimate.bound}."
    elif _memory_rate(plan, timeline) >= _NEAR_THE_ROOF * plan.target.hbm_bytes_per_us:
        yield "the consumers multiply. Memory is near its limit, so doing so faster gains little."
    elif plan.config.dequantizes_in_registers:
        yield "the consumers dequantise B and multiply, with the operands at hand."
    elif plan.swap_ab and plan.tile[0] < _FEW_ROWS:
        yield "the operands are at hand, but few rows keep the tensor cores far from their peak."
        yield "More rows in a call would cost little."
    else:
        yield "the operands are at hand, and the consumers multiply. Only a larger tile, narrower"
        yield "elements or a faster clock would shorten this."


def _loads(plan: Plan, timeline: Timeline) -> Iterator[str]:
    rate, roof = _memory_rate(plan, timeline), plan.target.hbm_bytes_per_us
    yield "the consumers wait for operands. By the planner's count of bytes, memory gives"
    yield f"{rate / 1e6:.2f} of its {roof / 1e6:.2f} TB/s,"
    if rate >= _NEAR_THE_ROOF * roof:
        yield "so only fewer bytes would help, such as narrower weights."
    elif "widener" in plan.config.role:
        yield "so look at the widener, which dequantises each stage before it is full."
    else:
        yield "so latency or L2 is the limit. Try more stages, a larger tile or a cluster."


def _epilogue(plan: Plan, timeline: Timeline) -> Iterator[str]:
    yield "the tensor cores wait while results are computed and stored. Fewer operations, and"
    yield "fewer or narrower inputs and outputs, would shorten it."
    if plan.arch != "sm100" and plan.config.pingpong_groups == 1 and plan.estimate.waves > 1:
        yield 'With schedule="pingpong" it would run beside the next mainloop.'


def _split_k(plan: Plan, timeline: Timeline) -> Iterator[str]:
    yield "the parts of a tile wait for each other, and are added up. Try fewer parts."


def _launch(plan: Plan, timeline: Timeline) -> Iterator[str]:
    yield "the SMs wait for the work before this kernel, set up, and find their tiles."
    if copies := ", ".join(copy.name for copy in plan.problem.copies):
        yield f"That work includes copies of {copies}; plan.explain() says how to avoid them."
    elif any(output.reduction for output in plan.problem.desc.program.outputs):
        yield "That work includes the second kernel of the last call's reduction."
    else:
        yield "Fewer, larger calls would spread this cost."
    if not plan.problem.spec.constant_b:
        yield "If b is a weight, constant_b=True lets its loads begin sooner."


def _tail(plan: Plan, timeline: Timeline) -> Iterator[str]:
    yield "some SMs have finished while others still work. Try another tile, or a split of K."


_ADVICE = {
    MAINLOOP: _mainloop,
    LOADS: _loads,
    EPILOGUE: _epilogue,
    SPLIT_K: _split_k,
    LAUNCH: _launch,
    TAIL: _tail,
}
