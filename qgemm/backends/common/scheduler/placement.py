"""Numbers a placed launch's clusters GPC by GPC: see `planner.config.placement`.

Of 132 SMs, one GPC offers clusters 8, and seven offer 16 or 18. Four TPCs are left over, which
only pairs can use. Lone CTAs fill one GPC after another, and need no new numbers. Clusters take
those TPCs, then go round all eight GPCs until the small one is full, and then round the others.
"""

from typing import Any

from qgemm.backends.common.dsl.flow import clamp, quotient, select, smaller
from qgemm.planner.config.placement import GPC_SMS

_GPCS, _SMALL_GPC_SMS, _SPARE_TPCS = 8, 8, 4


def number_by_gpc(cluster: Any, clusters: Any, size: int) -> Any:
    """A permutation of the clusters. It takes traced or Python integers.

    Each place in a round gives a run of numbers. The rounds may start at any GPC, so place i among
    seven is place i or i + 1 among eight, and its run goes between those two.
    """
    spare, rounds = _SPARE_TPCS * (size == 2), _SMALL_GPC_SMS // size
    among_eight = clamp(clusters - spare, 0, rounds * _GPCS)
    among_seven = clamp(clusters - spare - among_eight, 0, (GPC_SMS // size - rounds) * (_GPCS - 1))

    early, late = cluster - spare, cluster - spare - among_eight
    is_early = early < among_eight
    turn = select(is_early, quotient(early, _GPCS), quotient(late, _GPCS - 1))
    place = select(is_early, early - turn * _GPCS, late - turn * (_GPCS - 1))
    in_a_run = turn + _dealt(among_eight, _GPCS, select(is_early, place, place + 1))
    in_a_run += _dealt(among_seven, _GPCS - 1, place)
    numbered = select(early < 0, among_eight + among_seven + cluster, in_a_run)
    return select(late < among_seven, numbered, cluster)


def _dealt(count: Any, places: int, first: Any) -> Any:
    """How many the `first` places get, when `count` are dealt out to all in turn."""
    each = quotient(count, places)
    return first * each + smaller(first, count - each * places)
