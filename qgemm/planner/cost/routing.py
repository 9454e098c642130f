"""The tiles to expect of ragged rows, where only the device knows each group's height."""

from typing import Any, NamedTuple

import numpy as np

from qgemm.planner.features import Array

_EVEN_SHARE = 0.5  # of routings. In the others, the groups differ by more than a tile.
_UNIFORM_VARIANCE = 1 / 12  # of a number between 0 and 1
_LEAST_DEVIATION = 1e-3


class Expected(NamedTuple):
    mean: Array
    deviation: Array


def busy_groups(groups: int, rows: Any) -> Any:
    """That get any rows, if each row goes to one at random."""
    return np.minimum(np.ceil(groups * -np.expm1(-rows / max(groups, 1))), rows)


def evenly_routed(rows: Any, span_m: Array | int) -> Array:
    """The tiles down a group that gets so many rows on average, and differs only by chance."""
    return np.asarray(np.maximum(_mean_ceiling(rows / span_m, np.sqrt(rows) / span_m), 1))


def tiles_down(groups: Any, rows: Any, span_m: Array, most: Array) -> Expected:
    """On average over the groups. If those are uneven, each wastes half a tile."""
    even, uneven = evenly_routed(rows, span_m), np.maximum(rows / span_m + 0.5, 1)
    spilling = even % 1  # the share of the groups that take one more tile than the rest
    by_chance = np.minimum(spilling * (1 - spilling), _UNIFORM_VARIANCE) / np.maximum(groups, 1)
    by_routing = _EVEN_SHARE * (1 - _EVEN_SHARE) * (even - uneven) ** 2
    mean = uneven + _EVEN_SHARE * (even - uneven)
    return Expected(np.minimum(mean, most), np.sqrt(by_chance + by_routing) * (mean < most))


def mean_waves(tiles: Array, deviation: Array, clusters: Array) -> Array:
    """A plan that just fills its last wave often needs another. Tiles come in whole numbers."""
    return np.asarray(np.maximum(_mean_ceiling((tiles - 0.5) / clusters, deviation / clusters), 1))


def _mean_ceiling(mean: Array, deviation: Array) -> Array:
    """The mean of a uniformly random number, once it is rounded up."""

    def integral(x: Array) -> Array:
        whole = np.floor(x)
        return np.asarray((whole + 1) * (x - whole / 2))

    reach = np.maximum(deviation, _LEAST_DEVIATION) / np.sqrt(_UNIFORM_VARIANCE) / 2
    return np.asarray((integral(mean + reach) - integral(mean - reach)) / (2 * reach))
