"""The product on its target's roofline."""

import math
from typing import NamedTuple

from qgemm.planner.cost import tensor_rate
from qgemm.planner.plan import Plan

WIDTH, HEIGHT = 360, 280  # of the plot, inside its axes


class Axis(NamedTuple):
    """Logarithmic, between two powers of ten."""

    low: int
    high: int
    length: float

    @staticmethod
    def holding(*values: float, length: float) -> "Axis":
        low, high = math.log10(min(values) / 1.2), math.log10(max(values) * 1.5)
        return Axis(math.floor(low), math.ceil(high), length)

    def place(self, value: float) -> float:
        return (math.log10(value) - self.low) / (self.high - self.low) * self.length

    @property
    def ticks(self) -> list[float]:
        stride = 1 + (self.high - self.low) // 7
        return [10.0**power for power in range(self.low, self.high + 1, stride)]


class Roofline(NamedTuple):
    peak: float  # TFLOP/s
    bandwidth: float  # TB/s
    intensity: float  # FLOP for each byte from HBM
    rate: float
    x: Axis
    y: Axis

    @property
    def corners(self) -> list[tuple[float, float]]:
        first = max(10.0**self.x.low, 10.0**self.y.low / self.bandwidth)
        ridge = self.peak / self.bandwidth
        return [(first, first * self.bandwidth), (ridge, self.peak), (10.0**self.x.high, self.peak)]

    @property
    def ceiling(self) -> float:
        return min(self.peak, self.intensity * self.bandwidth)


def _flops(plan: Plan) -> float:
    problem, desc = plan.problem, plan.problem.desc
    rows = problem.m if problem.expected_rows is None else min(problem.m, problem.expected_rows)
    matrices = min(problem.batches, 1) if desc.varlen in ("m", "k") else problem.batches
    return 2.0 * matrices * rows * problem.n * problem.k / (1 + desc.symmetric)


def roofline(plan: Plan) -> Roofline | None:
    target, flops = plan.target, _flops(plan)
    if not flops or not plan.estimate.hbm_bytes:
        return None
    desc = plan.problem.desc
    per_cycle = tensor_rate(desc, target) * 16 / desc.arithmetic.staged_bits
    peak = per_cycle * target.sms * target.cycles_per_us / 1e6
    bandwidth = target.hbm_bytes_per_us / 1e6
    intensity, rate = flops / plan.estimate.hbm_bytes, flops / plan.predicted_us / 1e6
    x = Axis.holding(intensity, 10, peak / bandwidth, length=WIDTH)
    y = Axis.holding(rate, peak / 10, peak, length=HEIGHT)
    return Roofline(peak, bandwidth, intensity, rate, x, y)
