"""Hopper's kernel: the shared skeleton around a WGMMA mainloop."""

from functools import partial

from qgemm.backends.common.consumer.warps import MainloopType
from qgemm.backends.common.skeleton import PersistentKernel, run_roles
from qgemm.backends.sm90.mainloop import (
    AccumulatingMainloop,
    DequantMainloop,
    PipelinedDequantMainloop,
    TransposingMainloop,
    TrimmingMainloop,
    WarpDequantMainloop,
)
from qgemm.backends.sm90.promoting import (
    ByteMainloop,
    DoubleBufferedMainloop,
    PromotingMainloop,
    ScaleLoadingMainloop,
    TallByteMainloop,
)
from qgemm.planner.config.kernel import KernelConfig


def _mainloop(config: KernelConfig) -> MainloopType:
    if config.desc.arithmetic.decodes_to_bytes:
        return TallByteMainloop if config.mma_columns < config.tile[0] else ByteMainloop
    if config.scale_loads != config.copied_scales:
        return ScaleLoadingMainloop
    if config.desc.arithmetic.promotes:
        return DoubleBufferedMainloop if config.double_buffers_sums else PromotingMainloop
    if config.desc.transposed_operand:
        return TransposingMainloop
    if config.trimmed_loads:
        return TrimmingMainloop
    if config.uses_warp_mma:
        return WarpDequantMainloop
    if config.decodes_across_stages:
        return PipelinedDequantMainloop
    return DequantMainloop if config.dequantizes_in_registers else AccumulatingMainloop


def build(config: KernelConfig) -> PersistentKernel:
    return PersistentKernel(config, partial(run_roles, mainloop=_mainloop(config)))
