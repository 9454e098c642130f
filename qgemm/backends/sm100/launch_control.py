"""Cluster launch control: a running cluster takes the work of one that has not started."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl.flow import select
from qgemm.backends.common.dsl.ptx import assemble
from qgemm.backends.common.scheduler.warp import StaticIds

_RESPONSE_BYTES = 16


def try_cancel(response: Any, barrier: Any) -> None:
    """One thread asks. The response arrives on the barrier, through the async proxy."""
    text = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128"
    assemble(f"{text} [$0], [$1];", [], Int32(response), Int32(barrier))


def cancelled_cta(response: Any) -> Any:
    """The first CTA of the cluster that will now never start, or -1 if none was left."""
    text = """{
        .reg .b128 answer; .reg .b64 half<2>; .reg .pred cancelled;
        ld.shared.v2.b64 {half0, half1}, [$1];
        mov.b128 answer, {half0, half1};
        clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 cancelled, answer;
        mov.b32 $0, -1;
        @cancelled clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 $0, answer;
    }"""
    return assemble(text, [Int32], Int32(response))[0]


class CancelledIds(StaticIds):
    """The grid has a cluster for every id. A failure gives an id past the end, so none follows."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pipeline = context.pipelines["launch control"]
        self._response = context.memory.address("launch control")
        self._state = self._pipeline.state(producer=False)

    def after(self, work_id: Any) -> Any:
        with cute.arch.elect_one():
            barrier = self._pipeline.full_barrier(self._state)
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, _RESPONSE_BYTES)
            try_cancel(self._response, self._pipeline.full_address(0))
        self._pipeline.wait_until_full(self._state)
        self._state.advance()
        cta = cancelled_cta(self._response)
        cute.arch.fence_proxy("async.shared", space="cta")  # the next response overwrites this one
        cute.arch.sync_warp()
        return select(cta < 0, self.clusters, cta // self.size)
