"""The few kernels that serve a product at every token count, so that a server seldom compiles.

Most are chosen ahead, to be good everywhere. The first sizes that they serve badly each get their
own best kernel instead, as a training run with one size deserves.
"""

from functools import lru_cache

import numpy as np

from qgemm.frontend.call import SCALE_KEYS
from qgemm.lowering.problem import GemmDesc, Problem
from qgemm.planner.config.kernel import KernelConfig
from qgemm.planner.cost import Workload, forecast
from qgemm.planner.features import Array
from qgemm.planner.pins import Pins
from qgemm.planner.search import (
    Candidates,
    Needs,
    legal_candidates,
    needs,
    usable_sms,
    workload,
)
from qgemm.planner.target import Target

# The token counts to serve: any at all, but powers of two are the commonest.
_LADDER = np.array([[*[1, *(16 << i for i in range(11))] * 2, *np.geomspace(9, 16384, 45).round()]])
# A symmetric result is as wide as a layer, not as a batch.
_WIDTHS = np.array([[factor << power for power in range(7, 13) for factor in (2, 3)]])
_WORTH_A_KERNEL = 1.01  # the gain over those chosen ahead


class Portfolio:
    def __init__(self, pool: Candidates, standing: list[int], spare: int) -> None:
        self.pool, self._standing, self._spare = pool, standing, spare
        self._earned: list[int] = []

    @property
    def configs(self) -> list[KernelConfig]:
        return [self.pool.configs[row] for row in (*self._standing, *self._earned)]

    def pick(self, us: Array) -> int:
        """A row of the field, given each one's time. A size keeps the row that it once got."""
        usual, best = min(self._standing, key=us.item), int(us.argmin())
        enough = us.item(usual) / _WORTH_A_KERNEL
        if us.item(best) < enough and best not in self._earned and len(self._earned) < self._spare:
            self._earned.append(best)
        special = min(self._earned, key=us.item, default=usual)
        return special if us.item(special) < enough else usual


def kernel_budget(desc: GemmDesc) -> int:
    """How many kernels serve every token count, so that no sweep compiles more than eight.

    A single row makes a column-major tensor row-major, which is one more kernel. The token count
    also decides whether a column-major output or `Tile` is aligned, which doubles the rest.
    """
    if any(s.order == "col" for s in desc.storages[2:] if s.name not in SCALE_KEYS):
        return 3
    return 7 if desc.storage["a"].order == "col" else 8


def portfolio_for(problem: Problem, target: Target, pins: Pins) -> Portfolio:
    desc = problem.desc
    along_k = desc.varlen == "k"
    fixed = workload(problem)._replace(
        m=problem.m if along_k else None,
        n=None if desc.symmetric and not along_k else problem.n,
        k=None if along_k else 1 << max(problem.k - 1, 0).bit_length(),
        expected_rows=None,
    )
    return _portfolio(desc, target, pins, needs(problem, target, pins), fixed)


@lru_cache(maxsize=4096)
def _portfolio(
    desc: GemmDesc, target: Target, pins: Pins, needs: Needs, fixed: Workload
) -> Portfolio:
    pool, budget = legal_candidates(desc, target, pins, needs), kernel_budget(desc)
    ladder = (_WIDTHS if fixed.n is None else _LADDER).astype(float)
    if desc.varlen in ("m", "k"):  # the ladder then counts the tokens of a whole layer, or a group
        ladder = np.hstack([ladder[:, ::2], np.minimum(ladder[:, 1::2], 4096) * fixed.batches])
    m, n, k = (ladder if size is None else size for size in (fixed.m, fixed.n, fixed.k))
    work, sms = fixed._replace(m=m, n=n, k=k), usable_sms(target, pins)
    times = np.log(forecast(desc, pool.features, work, target, sms, None, pins.split_k).us)
    standing = _cover(times - times.min(axis=0), budget - budget // 3)
    return Portfolio(pool, standing, budget - len(standing))


def _cover(regret: Array, budget: int) -> list[int]:
    """The rows that leave the least regret, and none large: greedy picks, then swaps."""
    loss = regret + 10 * regret**2

    def best_addition(rows: list[int]) -> int:
        return int(np.minimum(loss, loss[rows].min(axis=0, initial=np.inf)).sum(axis=1).argmin())

    chosen: list[int] = []
    for _ in range(budget):
        chosen.append(best_addition(chosen))
    for _ in range(2 * budget):
        chosen = [*chosen[1:], best_addition(chosen[1:])]
    return sorted({chosen[i] for i in loss[chosen].argmin(axis=0)})
