"""How a warp holds a strip of 16 rows.

Lane l has rows l // 4 and l // 4 + 8, its *top* and *bottom*. The four lanes of a row share the
columns in runs of 2**spread. Tensor cores leave a spread of 1; `split_pairs` lowers it and
`join_pairs` raises it, so neither moves any data.
"""

from typing import Any

from cutlass import Boolean, cute

from qgemm.backends.common.dsl import codec
from qgemm.backends.common.dsl.flow import select

NATIVE_SPREAD, MAX_SPREAD = 1, 2
ROWS = (0, 8)  # the top and the bottom, from row l // 4

Pair = tuple[Any, Any]  # top and bottom


def held_columns(width: int, spread: int) -> list[int]:
    """The columns that lane 0 holds. Lane l's are `(l % 4) << spread` further on."""
    return [column for column in range(width) if (column >> spread) & 3 == 0]


def _shuffle(value: Any, source: Any) -> Any:
    if isinstance(value, Boolean):
        return cute.arch.shuffle_sync(codec.convert(value, "int"), source) != 0
    return cute.arch.shuffle_sync(value, source)


def _exchange(lane: Any, values: Pair, swap_before: Any, partner: int, swap_after: Any) -> Pair:
    source = (lane & 28) | ((lane & 1) << 1) | ((lane >> 1) & 1)
    first = _shuffle(select(swap_before, values[1], values[0]), source)
    second = _shuffle(select(swap_before, values[0], values[1]), source ^ partner)
    return select(swap_after, second, first), select(swap_after, first, second)


def raise_spread(lane: Any, values: Pair) -> Pair:
    """Of eight runs, lane q gives runs q and q + 4 for runs 2q and 2q + 1."""
    return _exchange(lane, values, (lane & 1) != 0, 1, (lane & 2) != 0)


def lower_spread(lane: Any, values: Pair) -> Pair:
    """Undoes `raise_spread`."""
    return _exchange(lane, values, (lane & 2) != 0, 2, (lane & 1) != 0)
