"""`Profile`: a timeline as text, as a web page and as a trace."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from qgemm.planner.config.timeline import HEADER_RECORDS, TRACK_RECORDS
from qgemm.planner.plan import Plan
from qgemm.profiling.timeline import Cta, Timeline
from qgemm.profiling.verdict import cause_shares, findings

_TRACE_EVENTS = 200_000  # about 20 MB
_LEAST_SHARE = 0.005  # that the text lists
_TEXT_WIDTH, _GLUE = 100, "\N{NO-BREAK SPACE}"


class Profile:
    """One launch among many, back to back."""

    def __init__(self, plan: Plan, timeline: Timeline) -> None:
        self.plan, self._timeline = plan, timeline
        self.duration_us = timeline.period_ns / 1e3
        self.causes = cause_shares(timeline)
        self.bound = next(iter(self.causes))
        by_role = defaultdict(list)
        for track in (track for cta in timeline.ctas for track in cta.tracks):
            by_role[track.role].append(track.steps)
        self.shares = {
            role: timeline.shares(steps, timeline.activities) for role, steps in by_role.items()
        }
        self.complete = not (timeline.dropped_spans or timeline.dropped_ctas)

    def _findings(self) -> Iterator[str]:
        timeline = self._timeline
        yield from findings(self.plan, timeline, self.causes)
        if timeline.dropped_spans:
            yield (
                f"{timeline.dropped_spans:,} spans were dropped, as a warp records only its first "
                f"{TRACK_RECORDS - HEADER_RECORDS:,}. The rest is taken to be like them."
            )
        if timeline.dropped_ctas:
            yield (
                f"{timeline.dropped_ctas:,} CTAs were dropped, as only the first "
                f"{len(timeline.ctas)} record. The shares are of those."
            )

    def __repr__(self) -> str:
        plan, timeline, problem = self.plan, self._timeline, self.plan.problem
        lines = [
            f"{problem.m}x{problem.n}x{problem.k} on {plan.target.name}: {plan.tiling}",
            f"{self.duration_us:.1f} us a call, on {timeline.sms} SMs at {timeline.ghz:.2f} GHz",
            "",
        ]
        for name, shares in {**self.shares, "each SM": self.causes}.items():
            listed = (f"{share:.0%} {x}" for x, share in shares.items() if share >= _LEAST_SHARE)
            unbroken = ", ".join(item.replace(" ", _GLUE) for item in listed)
            lines.append(_wrapped(f"{name:<11}", unbroken).replace(_GLUE, " "))
        lines += ["", f"Bound by: {self.bound}", *(_wrapped("- ", x) for x in self._findings())]
        return "\n".join(lines)

    def to_html(self) -> str:
        """A whole page, which needs no script and no other file."""
        from qgemm.profiling.page import render  # jinja2 is slow to import

        return render(self._timeline, profile=self, findings=list(self._findings()))

    _repr_html_ = to_html

    def to_chrome_trace(self) -> str:
        """JSON for Perfetto, with a process for each CTA. A long kernel keeps only some CTAs."""
        timeline = self._timeline
        most = max(sum(len(track.spans) for track in cta.tracks) for cta in timeline.ctas)
        ctas = timeline.spread(max(_TRACE_EVENTS // max(most, 1), 1))
        zero = min(cta.start for cta in ctas)  # Perfetto drops negative times
        events = [event for cta in ctas for event in self._events(cta, zero)]
        about = {"summary": repr(self), "ctas": f"{len(ctas)} of {len(timeline.ctas)} recorded"}
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about})

    def _events(self, cta: Cta, zero: int) -> Iterator[dict[str, Any]]:
        process, title = {"pid": cta.number + 1}, f"CTA {cta.number} on SM {cta.sm}"
        yield {"ph": "M", "name": "process_name", "args": {"name": title}, **process}
        for track in cta.tracks:
            # Thread ids are those of a whole system, so no two processes may share one.
            thread = {**process, "tid": 1000 * (cta.number + 1) + track.warp}
            yield {"ph": "M", "name": "thread_name", "args": {"name": track.name}, **thread}
            for activity, start, end in sorted(track.spans.tolist(), key=lambda x: (x[1], -x[2])):
                times = {"ts": (start - zero) / 1e3, "dur": (end - start) / 1e3}
                yield {"ph": "X", "name": self._timeline.activities[activity], **times, **thread}


def _wrapped(lead: str, text: str) -> str:
    lines = textwrap.wrap(text, _TEXT_WIDTH - len(lead), break_on_hyphens=False)
    return lead + ("\n" + " " * len(lead)).join(lines)
