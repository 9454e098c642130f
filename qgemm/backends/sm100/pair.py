"""Signals within a 2-CTA pair. The first, whose rank is even, issues for both."""

from typing import Any

from cutlass import Int32, Int64, cute

from qgemm.backends.common.dsl.ptx import assemble
from qgemm.backends.common.smem import shared_pointer


def is_first() -> Any:
    return (cute.arch.block_idx_in_cluster() & 1) == 0


def signal_own(barrier: Any) -> None:
    """One lane arrives in this CTA."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(shared_pointer(Int64, barrier, 8))


def signal_first(barrier: Any, publishes: bool = False) -> None:
    """One lane arrives in the first CTA. `publishes` releases this CTA's stages to it."""
    if publishes:
        assemble("fence.release.sync_restrict::shared::cta.cluster;", [])
    text = """{
        .reg .b32 remote;
        mapa.shared::cluster.u32 remote, $0, $1;
        mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [remote];
    }"""
    with cute.arch.elect_one():
        assemble(text, [], Int32(barrier), Int32(cute.arch.block_idx_in_cluster() & -2))


def wait(barrier: Any, phase: Any, published: bool = False) -> None:
    text = """{
        .reg .pred done;
        again:
        mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [$0], $1;
        @!done bra again;
    }"""
    assemble(text, [], Int32(barrier), Int32(phase))
    if published:
        assemble("fence.acquire.sync_restrict::shared::cluster.cluster;", [])
