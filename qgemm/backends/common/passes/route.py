"""The kernel behind `qgemm.route`: a stable counting sort of choices by expert."""

from typing import Any

from cutlass import Int32, Int64, cute

from qgemm.backends.common.arguments import GlobalTensor
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, clamp, loop, select, when
from qgemm.backends.common.passes.base import Pass
from qgemm.values import ceil_div

_WARPS, _LOADS = 16, 4  # each lane has `_LOADS` ids in flight
_STEP = 32 * _LOADS


class Route(Pass):
    """A CTA places one expert's choices, and the last CTA the dropped ones. Each reads every id,
    so none waits for another. A warp takes a run of ids twice: to count, and then to place.

    Every tensor is contiguous.
    """

    threads = 32 * _WARPS

    def blocks(self, tensors: dict[str, GlobalTensor]) -> Any:
        return tensors["cu_seqlens"].view.columns

    def locate(self, tensors: dict[str, GlobalTensor], *extras: Any) -> tuple[Any, ...]:
        """The warp's run of choices."""
        choices = Int32(tensors["order"].view.columns)
        length = ceil_div(choices, _WARPS * _STEP) * _STEP
        first = (Int32(cute.arch.thread_idx()[0]) >> 5) * length
        return first, clamp(choices, first, first + length)

    def run(self, tensors: dict[str, GlobalTensor], *located: Any) -> None:
        (first, stop), thread = located, Int32(cute.arch.thread_idx()[0])
        expert, warp, lane = Int32(cute.arch.block_idx()[0]), thread >> 5, thread & 31
        experts = Int32(tensors["cu_seqlens"].view.columns) - 1

        def keys_from(start: Any) -> list[tuple[Any, Any]]:
            """A dropped choice's key is `experts`, and past the run no CTA has the key."""
            ids, choices = tensors["expert_ids"], [start + 32 * i + lane for i in range(_LOADS)]
            loaded = [ids.load(_address(ids, choice), choice < stop) for choice in choices]
            keys = [select((x >= 0) & (x < experts), Int32(x), experts) for x in loaded]
            return [
                (choice, select(choice < stop, key, experts + 1))
                for choice, key in zip(choices, keys, strict=True)
            ]

        lower, equal = Cell(Int32(0)), Cell(Int32(0))
        for start in loop(first, stop, _STEP):
            for _, key in keys_from(start):
                lower.value += select(key < expert, 1, 0)
                equal.value += select(key == expert, 1, 0)

        shared = cute.arch.alloc_smem(Int32, 2 * _WARPS, 16).toint()
        counts = [_warp_sum(lower.value), _warp_sum(equal.value)]
        with when(lane == 0):
            ptx.store_shared(shared + 8 * warp, 8, counts)
        cute.arch.sync_threads()
        lower_in_run, equal_in_run = ptx.load_shared(shared + 8 * lane, 8, lane < _WARPS)
        first_row = _warp_sum(lower_in_run)
        _store(tensors["cu_seqlens"], expert, first_row, thread == 0)

        next_row = Cell(first_row + _warp_sum(select(lane < warp, equal_in_run, 0)))
        for start in loop(first, select(counts[1] > 0, stop, first), _STEP):
            for choice, key in keys_from(start):
                ballot = Int32(cute.arch.vote_ballot_sync(key == expert))
                row = next_row.value + Int32(cute.arch.popc(ballot & ~(Int32(-1) << lane)))
                next_row.value += Int32(cute.arch.popc(ballot))
                with when(key == expert):
                    _place(tensors, choice, row, expert < experts)


def _place(tensors: dict[str, GlobalTensor], choice: Any, row: Any, routed: Any) -> None:
    token = choice // Int32(tensors["positions"].view.columns)
    _store(tensors["order"], row, choice)
    _store(tensors["a_index"], row, select(routed, token, -1))
    _store(tensors["positions"], choice, select(routed, row, -1))
    if weights := tensors.get("weights"):
        nbytes = weights.storage.element_bytes
        bits = ptx.load_global(_address(weights, choice), nbytes)
        ptx.store_global(_address(tensors["by_row"], row), nbytes, bits)


def _address(tensor: GlobalTensor, index: Any) -> Any:
    return tensor.base + Int64(index) * tensor.storage.element_bytes


def _store(tensor: GlobalTensor, index: Any, value: Any, valid: Any = True) -> None:
    ptx.store_global(_address(tensor, index), 4, [value], valid)


def _warp_sum(value: Any) -> Any:
    return Int32(cute.arch.warp_redux_sync(value, "add"))
