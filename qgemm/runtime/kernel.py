"""A compiled plan."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from qgemm.planner.plan import Plan
from qgemm.runtime.cache import binary_for
from qgemm.runtime.dispatch import run
from qgemm.runtime.resources import Resources, read_resources, read_sass


class Kernel:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._binary = binary_for(plan.config)

    def __call__(self, tensors: Mapping[str, Any]) -> Any:
        """As `matmul` with this plan and its spec. The tensors may have other sizes."""
        return run(self.plan.problem.spec, tensors, self.plan)

    @property
    def ptx(self) -> str:
        return self._binary.ptx.decode().rstrip("\0")

    @property
    def cubin(self) -> bytes:
        return self._binary.cubin

    @cached_property
    def sass(self) -> str:
        return read_sass(self.cubin)

    @cached_property
    def resources(self) -> Resources:
        return read_resources(self.cubin, self.plan.smem_bytes)

    def __repr__(self) -> str:
        return f"<Kernel {self.plan.config.tiling} for {self.plan.arch}>"
