"""Zeroes the rows that no group owns, in the outputs that qgemm allocated."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.arguments import GlobalTensor
from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import loop, select
from qgemm.backends.common.ragged import owned_rows
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.kernel import WARP, Role
from qgemm.planner.config.signature import row_batches


def zero_unowned_rows(context: Context, role: Role) -> None:
    arguments = context.arguments
    outputs = [tensor for tensor in arguments.tensors.values() if tensor.storage.zero_unowned]
    if not outputs:
        return
    context.wait_for_previous_kernel()
    warps = Int32(cute.arch.grid_dim()[0]) * role.warps
    warp = Int32(cute.arch.block_idx()[0]) * role.warps + context.warp_within(role.name)
    for batch in loop(0, row_batches(context.desc, arguments.sizes)):
        first, end = owned_rows(arguments, batch)
        # Each matrix starts on another warp, so that short ones spread over the whole grid.
        mine = (warp + batch % warps * WARP) % warps
        for index in loop(mine, arguments.sizes.m - (end - first), warps):
            for tensor in outputs:
                _zero_row(tensor, batch, select(index < first, index, index - first + end))


def _zero_row(tensor: GlobalTensor, batch: Any, row: Any) -> None:
    storage = tensor.storage
    nbytes = ALIGNMENT if storage.aligned and storage.order == "row" else storage.element_bytes
    run, zeros = nbytes // storage.element_bytes, [Int32(0)] * max(nbytes // 4, 1)
    for column in loop(cute.arch.lane_idx() * run, tensor.view.columns, WARP * run):
        ptx.store_global(tensor.address(batch, row, column), nbytes, zeros)
