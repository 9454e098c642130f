"""What a profiled kernel records, in the layout that the host and the device agree on.

A *track* is one warp's list of records, of four 32-bit words each. The first holds the global timer
and the SM's clock as the warp starts, and its SM. The second holds both clocks as it ends, and how
many spans it had. Each of the rest is a span: an activity's number, its start and its end.
"""

from qgemm.planner.config.kernel import KernelConfig

RECORD_WORDS, HEADER_RECORDS = 4, 2
TRACK_RECORDS = 4096  # later spans are dropped
MAX_CTAS = 264  # later ones record nothing
SHORTEST_WAIT = 48  # ticks of two cycles; a shorter one is only the time to look at the barrier

SETUP, PREVIOUS_KERNEL, TURN = "setup", "wait: previous kernel", "wait: ping-pong turn"
LOAD, MAINLOOP, TRANSPOSE, SPLIT_K, EPILOGUE = (
    "load",
    "mainloop",
    "transpose",
    "split-K",
    "epilogue",
)


def waiting_for(state: str, pipeline: str) -> str:
    return f"wait: {state} {pipeline}"


def activities(config: KernelConfig) -> list[str]:
    waits = [waiting_for(state, x.name) for x in config.pipelines for state in ("free", "full")]
    return [SETUP, PREVIOUS_KERNEL, TURN, LOAD, MAINLOOP, TRANSPOSE, SPLIT_K, EPILOGUE, *waits]


def tracked_warps(config: KernelConfig) -> dict[int, str]:
    """Each loader warp, and the first warp of each other role in each warpgroup."""
    return {
        warp: role.name
        for role in config.roles
        for warp in range(
            role.first_warp, role.first_warp + role.warps, 1 if role.name == "loader" else 4
        )
    }
