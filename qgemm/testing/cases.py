"""A `Subject` is one kernel under test. Its `Case`s vary only run-time values, such as sizes."""

import contextlib
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

import qgemm
from qgemm.frontend.ir.program import output_name
from qgemm.planner.config.kernel import GRID_SCHEDULERS
from qgemm.planner.plan import make_plan
from qgemm.testing.layouts import GUARD_BYTES, MemoryLayout, Style, lay_out
from qgemm.testing.samples import HardSampler
from qgemm.testing.template import ProductTemplate, Sizes, meta_outputs, meta_tensors

_TRIES = 200
_SPLITS = (None, 2, 3, 7, "stream")


class Reach(NamedTuple):
    """The largest sizes that a case may have, and the NaN guard band round each of its tensors."""

    m: int
    n: int
    k: int
    guard_bytes: int = GUARD_BYTES


USUAL = Reach(640, 640, 768)


@dataclass(frozen=True)
class Subject:
    name: str
    template: ProductTemplate
    target: str
    sizes: Sizes  # at which it is planned
    pins: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[int, int, int] = (1, 16, 1)  # m, n and k are multiples of these
    styles: Mapping[str, Style] = field(default_factory=dict)  # by default "padded"
    outputs: str = "given"  # or "allocated", or "in place": in `c`

    @cached_property
    def plan(self) -> qgemm.Plan:
        case = Case(self, 0, self.sizes, self.pins)
        return qgemm.plan(case.spec, case.metas(), self.target, **self.pins)

    def pinned(self, **pins: Any) -> "Subject":
        return replace(self, pins={**self.pins, **pins})

    def case(self, number: int, reach: Reach = USUAL) -> "Case":
        """Case 0 is near the largest sizes, and has many tiles for each CTA."""
        rng = random.Random(f"{self.name} {number}")
        splits = self.plan.config.splits
        if splits:  # only a long K is worth splitting, and only a small result keeps that quick
            reach = reach._replace(m=reach.m * 2 // 3, n=reach.n * 2 // 3, k=reach.k * 6)
        if self.plan.config.desc.program.keeps_rows:  # a wider row would take another kernel
            reach = reach._replace(n=min(reach.n, self.plan.span[1]))
        for _ in range(_TRIES):
            sizes = self._draw_sizes(rng, reach, large=number == 0)
            pins: dict[str, Any] = {"swizzle": rng.choice([None, 1, 2, 3, 5])}
            pins["tiled_scales"] = self.plan.decisions.get("tiled_scales")  # or sizes would choose
            if splits and number:
                pins["split_k"] = rng.choice(_SPLITS)
            if self.plan.scheduler not in GRID_SCHEDULERS:
                pins["max_sms"] = rng.choice([4, 8] if number == 0 else [4, 6, 16, None])
            case = Case(self, rng.getrandbits(32), sizes, {**self.pins, **pins}, reach.guard_bytes)
            with contextlib.suppress(qgemm.SpecError, qgemm.PlanError):
                if case.plan(case.metas(), self.target).config == self.plan.config:
                    return case
        raise qgemm.PlanError(f"no sizes up to {reach[:3]} were found that use this kernel")

    def _draw_sizes(self, rng: random.Random, reach: Reach, large: bool) -> Sizes:
        m, n, k = (
            draw_size(rng, most, step, large) for most, step in zip(reach, self.steps, strict=False)
        )
        spec, groups = self.template.spec, None
        if self.sizes.groups is not None:
            groups = rng.choice([3, 4] if large else [1, 2, 3, 4, 7, 40])
            if groups > 4:  # and so that it stays quick
                n = draw_size(rng, reach.n // 4, self.steps[1], False)
                k = k if spec.varlen == "k" else draw_size(rng, reach.k // 4, self.steps[2], False)
                m = m if spec.varlen == "m" else draw_size(rng, reach.m // 4, self.steps[0], False)
        m = n if spec.symmetric else m
        tokens = rng.randint(max(m // 2, 2), m + 40) if spec.gather or spec.scatter else None
        return Sizes(m, n, k, groups, tokens)


def draw_size(rng: random.Random, most: int, step: int, large: bool) -> int:
    """Often tiny, or at or beside a tile's edge, and now and then zero."""
    if large:
        size = rng.randint(most * 3 // 4, most)
    elif rng.random() < 0.01:
        return 0
    else:
        edge = 64 * rng.randint(1, max(most // 64, 1)) + rng.choice([-step, 0, 0, step])
        size = rng.choice([*(rng.randint(1, limit) for limit in (20, most // 3, most)), edge])
    return max(size // step, 1) * step


@dataclass(frozen=True)
class Case:
    subject: Subject
    seed: int
    sizes: Sizes
    pins: Mapping[str, Any]
    guard_bytes: int = GUARD_BYTES

    @cached_property
    def spec(self) -> qgemm.Spec:
        """The layouts are read from the strides, which a style may have changed."""
        return replace(self.subject.template.spec, a_layout=None, b_layout=None)

    @cached_property
    def _layouts(self) -> dict[str, MemoryLayout]:
        subject, rng = self.subject, random.Random(self.seed)
        metas = meta_tensors(subject.template, self.sizes)
        outputs = metas.pop("out", ())
        if subject.outputs == "given" and not outputs:
            outputs = meta_outputs(self.spec, metas, None)
        metas |= {output_name(position): meta for position, meta in enumerate(outputs)}
        return {
            name: lay_out(meta, self._style(name), rng, self.guard_bytes)
            for name, meta in metas.items()
            if isinstance(meta, Tensor)
        }

    def _style(self, name: str) -> Style:
        template = self.subject.template
        if name.endswith("_scale") and (
            template.is_blocked(name[0]) or template.scale(name[0]).per_tensor or "global" in name
        ):
            return "compact"
        return self.subject.styles.get(name, "padded")

    def _assemble(self, placed: dict[str, Tensor]) -> dict[str, Any]:
        outputs = tuple(placed.pop(name) for name in list(placed) if name.startswith("out["))
        outputs = (placed["c"],) if self.subject.outputs == "in place" else outputs
        return {**self.subject.template.arguments, **placed, "out": outputs or None}

    def metas(self) -> dict[str, Any]:
        return self._assemble({name: layout.meta() for name, layout in self._layouts.items()})

    def plan(self, tensors: Mapping[str, Any], target: str | None) -> qgemm.Plan:
        made = qgemm.plan(self.spec, tensors, target, **self.pins)
        kernel = self.subject.plan.candidate
        if made.candidate == kernel or made.problem.desc != kernel.config.desc:
            return made
        # No pin asks for a kernel that can split K and also leaves the parts to the planner.
        return make_plan(made.problem, made.target, made.pins, kernel)

    def tensors(self) -> dict[str, Any]:
        """On the CPU, so that a seed gives the same data on every machine."""
        template = self.subject.template
        sampler = HardSampler(template, self.sizes, self.seed)
        values = sampler.tensors(meta_tensors(template, self.sizes))
        return self._assemble({n: x.place(values.get(n)) for n, x in self._layouts.items()})

    def __str__(self) -> str:
        pins = {name: self.pins.get(name) for name in ("swizzle", "max_sms", "split_k")}
        facts = self.sizes._asdict() | pins
        return ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
