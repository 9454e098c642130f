"""Where in TMEM each accumulator lies.

Two that overlap share one pair of barriers, and so take turns by its phase. Consumers free one once
they have read the shared columns. They finish with the rest before they free the other, which is
what lets the issuer overwrite it.
"""

from typing import Any

from qgemm.backends.common.pipelines import PipelineState
from qgemm.planner.config.kernel import KernelConfig


def shared_columns(config: KernelConfig) -> int:
    second = config.region["accumulator 1"]
    return second.nbytes - second.offset


def first_column(config: KernelConfig, state: PipelineState, producer: bool) -> Any:
    """Of the accumulator that a state has reached. A producer's phase starts at 1."""
    turn = state.phase.value ^ int(producer) if shared_columns(config) else state.index.value
    return turn * config.region["accumulator 1"].offset
