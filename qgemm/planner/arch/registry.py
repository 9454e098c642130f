"""Each architecture's legal plans, behind one interface."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from qgemm.frontend.problem import GemmDesc
from qgemm.planner.arch import sm90, sm100, sm120
from qgemm.planner.config.build import TILE_WIDTHS, complete
from qgemm.planner.config.kernel import KernelConfig, TileConfig
from qgemm.planner.config.smem import ENOUGH_STAGES
from qgemm.planner.target import Target

_SPACES: dict[str, Any] = {"sm90": sm90, "sm100": sm100, "sm120": sm120}

Shape = tuple[tuple[int, int], str]  # a tile and a schedule


def shapes(target: Target) -> list[Shape]:
    heights = _SPACES[target.arch].HEIGHTS
    return [((m, n), name) for name in heights for m in heights[name] for n in TILE_WIDTHS]


def clusters(target: Target) -> tuple[tuple[int, int], ...]:
    """Those that the planner tries unless it is pinned."""
    return _SPACES[target.arch].CLUSTERS


@lru_cache(maxsize=8192)
def design(desc: GemmDesc, tiling: TileConfig, target: Target) -> KernelConfig:
    """Derives a whole config, or says why the tiling cannot work."""
    return complete(desc, tiling, target, _SPACES[target.arch].arch_config(desc, tiling, target))


def variants(config: KernelConfig, target: Target) -> Iterator[KernelConfig]:
    """A config, and the one that trades a stage for wider stores, if that buys any."""
    yield config
    if config.stages > ENOUGH_STAGES:
        fewer = config.tiling._replace(stages=config.stages - 1)
        other = design(config.desc, fewer, target)
        if other.staging != config.staging:
            yield other
