"""Groups, as the device reads them. Offsets and counts are clamped to stay in bounds."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Int32, cute

from qgemm.backends.common.arguments import Arguments, GlobalTensor
from qgemm.backends.common.dsl.flow import (
    Cell,
    clamp,
    larger,
    loop,
    repeat_while,
    select,
    smaller,
    when,
)
from qgemm.planner.config.kernel import WARP

_IDS_MAY_DECREASE = {"static": False, "dynamic": False, "one_tile": False, "clc": True}


def _entry(tensor: GlobalTensor, position: Any, valid: Any, most: Any) -> Any:
    return Int32(clamp(tensor.load(tensor.address(0, position), valid), 0, most))


def boundary(arguments: Arguments, group: Any, valid: Any = True) -> Any:
    """Where a group starts, and the one before it ends."""
    total = getattr(arguments.sizes, str(arguments.desc.varlen))  # m or k
    return boundary_in(arguments.tensors, total, group, valid)


def boundary_in(tensors: dict[str, GlobalTensor], total: Any, group: Any, valid: Any) -> Any:
    if "offs" in tensors:
        return _entry(tensors["offs"], group - 1, (group > 0) & valid, total)
    return _entry(tensors["cu_seqlens"], group, valid, total)


def group_span(arguments: Arguments, group: Any, valid: Any = True) -> tuple[Any, Any]:
    """A group's start and length along the ragged axis; an empty one where not `valid`."""
    if arguments.desc.varlen == "masked":
        return Int32(0), _entry(arguments.tensors["counts"], group, valid, arguments.sizes.m)
    start, end = boundary(arguments, group, valid), boundary(arguments, group + 1, valid)
    return start, larger(end - start, 0)


def blocks_before(arguments: Arguments, group: Any, block: int) -> Any:
    """How many blocks the earlier groups fill, each padded apart. A whole warp calls it."""
    total, lane = Cell(Int32(0)), cute.arch.lane_idx()
    for first in loop(0, group, WARP):
        length = group_span(arguments, first + lane, first + lane < group)[1]
        total.value += (length + block - 1) >> (block.bit_length() - 1)
    return Int32(cute.arch.warp_redux_sync(total.value, "add"))


def owned_rows(arguments: Arguments, batch: Any) -> tuple[Any, Any]:
    """The first row of a result matrix that a group owns, and the end of those rows."""
    if arguments.desc.varlen == "m":
        first = boundary(arguments, Int32(0))
        return first, larger(boundary(arguments, arguments.sizes.batches), first)
    if arguments.desc.varlen == "masked":
        return group_span(arguments, batch)
    assert arguments.desc.varlen in (None, "k"), arguments.desc.varlen
    return Int32(0), arguments.sizes.m


def visited_group(arguments: Arguments, turn: Any, valid: Any) -> Any:
    """The batch or group at this place in `batch_order`."""
    if "batch_order" not in arguments.tensors:
        return turn
    return _entry(arguments.tensors["batch_order"], turn, valid, arguments.sizes.batches - 1)


class Found(NamedTuple):
    group: Any  # -1 if there is none
    start: Any
    length: Any
    before: Any  # the items of the groups before it
    items: Any  # its own; at least one


class GroupWindow:
    """Finds the group that an item, such as a row of tiles, is in: a prefix sum, 32 at a time."""

    def __init__(
        self, arguments: Arguments, count: Callable[[Any, Any], Any], laps: int = 1
    ) -> None:
        """`count(length, lap)` gives a group's items, on each of `laps` walks through them all."""
        self._arguments, self._count, self._laps = arguments, count, laps
        self._turns_seen, self._items_seen = Cell(Int32(0)), Cell(Int32(0))
        self._held = Found(*(Cell(Int32(0)) for _ in Found._fields))

    def _advance(self) -> None:
        arguments, held, lane = self._arguments, self._held, cute.arch.lane_idx()
        turn, groups = self._turns_seen.value + lane, arguments.sizes.batches
        exists = turn - groups < (self._laps - 1) * groups
        lap = select(turn < groups, 0, 1) if self._laps > 1 else 0
        held.group.value = visited_group(arguments, turn - lap * groups, exists)
        held.start.value, held.length.value = group_span(arguments, held.group.value, exists)
        total = held.items.value = select(exists, self._count(held.length.value, lap), 0)
        for distance in (1, 2, 4, 8, 16):
            earlier = cute.arch.shuffle_sync(total, (lane - distance) & (WARP - 1))
            total += select(lane >= distance, earlier, 0)
        held.before.value = self._items_seen.value + total - held.items.value
        self._items_seen.value += cute.arch.shuffle_sync(total, WARP - 1)
        self._turns_seen.value += WARP

    def find(self, position: Any, possible: Any) -> Found:
        held, groups = self._held, self._arguments.sizes.batches
        if _IDS_MAY_DECREASE[self._arguments.config.scheduler]:  # then start the walk again
            with when(position < cute.arch.shuffle_sync(held.before.value, 0)):
                self._turns_seen.value = self._items_seen.value = 0

        def further() -> Any:
            more = self._turns_seen.value - groups < (self._laps - 1) * groups
            return possible & more & (position >= self._items_seen.value)

        for _ in repeat_while(further):
            self._advance()
        passed = cute.arch.vote_ballot_sync(held.before.value + held.items.value <= position)
        lane = smaller(Int32(cute.arch.popc(passed)), WARP - 1)
        found = Found(*(cute.arch.shuffle_sync(cell.value, lane) for cell in held))
        valid = possible & (position < self._items_seen.value)
        return found._replace(group=select(valid, found.group, -1), items=larger(found.items, 1))
