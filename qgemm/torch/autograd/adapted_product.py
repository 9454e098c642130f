"""A product whose `a2` is its own `a` times a matrix, as in LoRA.

Both terms of a's gradient then come from one kernel, the adapter's as its second product.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.call import Call
from qgemm.frontend.spec import Spec
from qgemm.planner.plan import Plan
from qgemm.torch.autograd.operand_gradients import Like, Matmul, gradient_of_b
from qgemm.torch.autograd.saved_product import Forward, SavedProduct

DOWN = "lora.down"  # (k, r), in place of a2. No Python parameter can have this name.

_PLAIN = Spec()


class AdaptedProduct(SavedProduct):
    def __init__(
        self, call: Call, wanted: Collection[str], down: Tensor, matmul: Matmul, fp8: bool
    ) -> None:
        through_a2 = ["a2"] * ("a" in wanted or DOWN in wanted)
        super().__init__(call, [*wanted, *through_a2], matmul, fp8=fp8)
        self.names[self.names.index("a2")] = DOWN
        self._reads.add(DOWN)
        if DOWN in wanted:
            self.wanted[DOWN] = Like.of(down)
        if DOWN in wanted or "a2" in self._reads:
            self._reads.add("a")

    def run(self, given: dict[str, Any], plan: Plan | None) -> Forward:
        a2 = self._project(given)
        operands = {name: x for name, x in given.items() if name != DOWN}
        return super().run(operands | {"a2": a2}, plan)._replace(made={"a2": a2})

    def _project(self, given: Mapping[str, Any]) -> Tensor:
        return self.matmul(_PLAIN, {"a": given["a"], "b": given[DOWN]})

    def restored(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The saved a2 is on no graph, so a second derivative makes it again."""
        remakes = "a2" in saved and torch.is_grad_enabled()
        return saved | {"a2": self._project(saved)} if remakes else saved

    def through_second_product(
        self, saved: dict[str, Any], d_acc: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        found, _ = super().through_second_product(saved, d_acc)
        if "a2" not in found:
            return found, {}
        d_a2 = found.pop("a2")
        if like := self.wanted.get(DOWN):
            found[DOWN] = gradient_of_b(_PLAIN, saved, d_a2, like, self.matmul)
        return found, {"a2": d_a2, "b2": saved[DOWN].mT}
