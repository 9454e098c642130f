"""Each architecture's legal plans, behind one interface."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import Any

from qgemm.errors import PlanError
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.arch import sm90, sm100, sm120
from qgemm.planner.config.build import TRIMMED_ROWS, SearchLimits, complete
from qgemm.planner.config.kernel import Candidate, KernelConfig, Layout, TileConfig
from qgemm.planner.config.smem import ENOUGH_STAGES
from qgemm.planner.target import Target
from qgemm.values import round_up

_ARCHS: dict[str, Any] = {"sm90": sm90, "sm100": sm100, "sm120": sm120}


def shapes(target: Target) -> list[tuple[tuple[int, int], Layout]]:
    offered = _ARCHS[target.arch].SHAPES.items()
    return [((m, n), layout) for layout, sizes in offered for m, n in product(*sizes)]


def clusters(target: Target) -> tuple[tuple[int, int], ...]:
    """Those that the planner tries unless it is pinned."""
    return _ARCHS[target.arch].CLUSTERS


def cluster_splits(target: Target) -> tuple[int, ...]:
    """The values of `cluster_k` that it tries."""
    return _ARCHS[target.arch].CLUSTER_SPLITS


def limits(target: Target) -> SearchLimits:
    return _ARCHS[target.arch].LIMITS


@lru_cache(maxsize=8192)
def configure(desc: GemmDesc, tiling: TileConfig, target: Target) -> KernelConfig:
    """Derives a whole config, or says why the tiling cannot work."""
    arch = _ARCHS[target.arch].arch_config(desc, tiling, target)
    if arch.column_shares > 1:
        with suppress(PlanError):  # their buffers may leave no room for a pinned number of stages
            return complete(desc, tiling, target, arch)
        arch = arch._replace(column_shares=1)
    return complete(desc, tiling, target, arch)


def candidate(desc: GemmDesc, tiling: TileConfig, target: Target) -> Candidate:
    """A taller kernel that trims its tile, unless there is none, or it has too few stages."""
    m, n = tiling.tile
    if tiling.layout.swap_ab and (trim := round_up(m, TRIMMED_ROWS) - m):
        with suppress(PlanError):
            taller = configure(desc, tiling._replace(tile=(m + trim, n)), target)
            if trim in taller.trims:
                return Candidate(taller, trim)
    return Candidate(configure(desc, tiling, target))


def variants(first: Candidate, target: Target) -> Iterator[Candidate]:
    """A candidate, and the one that trades a stage for wider stores, if that buys any."""
    yield first
    config = first.config
    if ENOUGH_STAGES < config.stages <= 2 * ENOUGH_STAGES:
        other = candidate(config.desc, first.tiling._replace(stages=config.stages - 1), target)
        if other.config.staging != config.staging:
            yield other
