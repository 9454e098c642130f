"""A product and the passes that finish its epilogue, made ready as one launch."""

from collections.abc import Callable, Mapping
from typing import Any

from qgemm.frontend.call import Call, check_call
from qgemm.lowering.placement import Placed
from qgemm.lowering.row_passes import RowPasses
from qgemm.planner.plan import Plan
from qgemm.runtime.launch import Launch
from qgemm.runtime.shortcut import Describe


class LaunchWithPasses:
    def __init__(
        self, plan: Plan, call: Call, placed: list[Placed], prepare: Callable[[Call, Plan], Any]
    ) -> None:
        """`prepare` makes the launch of a later pass, once there are tensors for it."""
        self._passes, self._plans, self._prepare = RowPasses(call), plan.passes, prepare
        self._returns_tuple = call.program.returns_tuple
        self.product = Launch(plan, self._passes.first_call(call), placed)
        self._launches = {0: self.product}

    def __call__(self, tensors: Mapping[str, Any]) -> Any:
        outputs = self._passes.run(tensors, self._launch)
        return tuple(outputs) if self._returns_tuple else outputs[0]

    def shortcut(self, tensors: Mapping[str, Any], describe: Describe) -> None:
        return None

    def _launch(self, number: int, tensors: Mapping[str, Any]) -> Any:
        if number not in self._launches:
            call = check_call(self._passes.later[number - 1].spec, tensors)
            self._launches[number] = self._prepare(call, self._plans[number - 1])
        return self._launches[number](tensors)
