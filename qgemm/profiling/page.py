"""A profile as a web page. A lane is sampled at each pixel, so a long kernel's is no larger."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from qgemm.planner.config import timeline as layout
from qgemm.planner.report import page as plan_page
from qgemm.profiling import timeline as tracks
from qgemm.profiling import verdict
from qgemm.profiling.timeline import Cta, Steps, Timeline

_PIXELS, _OVERVIEW_PIXELS, _OVERVIEW_CTAS = 720, 240, 32
_CLOSE_UP_NS = 20_000
_LEAD = 0.15  # of the launch's length: how much of the time before zero is drawn
_COLOURS = {
    name: colour
    for colour, names in {
        "var(--accent)": (layout.MAINLOOP,),
        "var(--c0)": (layout.LOAD, tracks.WORK),
        "var(--c1)": (tracks.FULL_STAGE, verdict.LOADS),
        "var(--c2)": (layout.EPILOGUE,),
        "var(--c3)": (layout.SPLIT_K,),
        "var(--c4)": (layout.SETUP, verdict.LAUNCH),
        "var(--c5)": (tracks.FREE_STAGE,),
        "var(--c6)": (layout.TRANSPOSE,),
        "var(--c7)": (layout.PREVIOUS_KERNEL,),
        "var(--faint)": (tracks.OTHER,),
        "var(--ink)": (tracks.UNRECORDED,),
        "var(--panel)": (tracks.IDLE, verdict.TAIL),
    }.items()
    for name in names
}


class Chart(NamedTuple):
    title: str
    lanes: list[tuple[str, dict[str, str]]]  # a name, and an SVG path for each label
    pixels: int
    ticks: list[tuple[float, str]]  # how far along, from 0 to 1, and the microseconds


def _chart(
    title: str, lanes: dict[str, Steps], names: Sequence[str], window: tuple[int, int], pixels: int
) -> Chart:
    start, end = window
    times = (start + (np.arange(pixels) + 0.5) * (end - start) / pixels).astype(np.int64)
    drawn = []
    for lane, steps in lanes.items():
        labels, paths = steps.at(times, outside=len(names) - 1), dict[str, str]()
        firsts = np.flatnonzero(np.diff(labels, prepend=-1))
        for first, length in zip(firsts, np.diff(firsts, append=pixels), strict=True):
            name = names[labels[first]]
            paths[name] = paths.get(name, "") + f"M{first} 0h{length}"
        drawn.append((lane, paths))
    decade = 10 ** int(np.log10(max(end / 10, 1)))
    step = next(x * decade for x in (1, 2, 5, 10) if x * decade * 10 >= end)
    ticks = [((ns - start) / (end - start), f"{ns / 1e3:g}") for ns in range(0, end, step)]
    return Chart(title, drawn, pixels, ticks)


def _charts(timeline: Timeline) -> Iterator[Chart]:
    def window(first: int, end: int) -> tuple[int, int]:
        return max(min(first, 0), -int(_LEAD * end)), end

    def of_warps(title: str, cta: Cta, end: int) -> Chart:
        lanes = {track.name: track.steps for track in cta.tracks}
        title = f"{title}: CTA {cta.number}, on SM {cta.sm}"
        return _chart(title, lanes, timeline.activities, window(cta.start, end), _PIXELS)

    ctas = timeline.spread(_OVERVIEW_CTAS)
    yield of_warps("The last to finish", ctas[0], timeline.end)
    if timeline.end > 3 * _CLOSE_UP_NS:
        yield of_warps("Its start", ctas[0], max(ctas[0].start, 0) + _CLOSE_UP_NS)
    lanes = {f"CTA {cta.number}": verdict.causes_of(timeline, cta) for cta in ctas}
    title = f"What holds up {len(ctas)} of the CTAs, from the last to finish to the first"
    whole = window(min(cta.start for cta in ctas), timeline.end)
    yield _chart(title, lanes, verdict.CAUSES, whole, _OVERVIEW_PIXELS)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).parent, Path(plan_page.__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["colour"] = lambda name: _COLOURS.get(name, "var(--rule)")
    return environment.get_template("profile.html")


def render(timeline: Timeline, **facts: Any) -> str:
    return _template().render(timeline=timeline, charts=list(_charts(timeline)), **facts)
