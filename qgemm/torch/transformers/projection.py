"""A linear layer as the operands of a product, and modules that stack several."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from qgemm.frontend.spec import Spec
from qgemm.torch.modules import Linear
from qgemm.torch.products import product
from qgemm.torch.transformers.stacking import lay_end_to_end, stacked
from qgemm.torch.transformers.stock import Converted, is_dense, is_untouched


class Rows(NamedTuple):
    """A projection's input. With `mean_square`, each row is still to be divided by its root."""

    values: Tensor
    mean_square: Tensor | None = None


class Specs(NamedTuple):
    """An epilogue's spec, and the same for weights that nothing in flight writes."""

    waiting: Spec
    early: Spec

    @staticmethod
    def of(epilogue: Any) -> "Specs":
        return Specs(Spec(epilogue=epilogue), Spec(epilogue=epilogue, constant_b=True))


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    fp8: bool
    constant: bool  # as `Spec.constant_b`

    def spec(self, specs: Specs) -> Spec:
        return specs.early if self.constant else specs.waiting

    def operands(self, rows: Rows | None) -> dict[str, Any]:
        """Without rows, those of a chain's second product."""
        tensors = {"b": self.weight.mT, "bias": self.bias}
        return (
            tensors
            if rows is None
            else tensors | {"a": rows.values, "mean_square": rows.mean_square}
        )

    def multiply(self, specs: Specs, rows: Rows, **arguments: Any) -> Any:
        return product(self.spec(specs), self.operands(rows) | arguments, fp8=self.fp8)


def read_projection(module: Any, constant: bool = False) -> Projection | None:
    """None unless calling the module would do nothing but this product."""
    if type(module) is not Linear or not is_untouched(module):
        return None
    weight, bias = module.weight, module.bias
    if not (is_dense(weight) and is_dense(bias)):
        return None
    return Projection(weight, bias, module.fp8, constant)


def read_projections(parent: nn.Module, names: Sequence[str], constant: bool) -> Any:
    """All of them, or None."""
    found = [read_projection(getattr(parent, name), constant) for name in names]
    return None if any(x is None for x in found) else found


def stack(parts: Sequence[Projection]) -> Projection | None:
    """One projection that gives their results side by side, if that copies no weight."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(x.fp8 != first.fp8 or (x.bias is None) != (first.bias is None) for x in parts):
        return None
    weight = stacked([x.weight for x in parts])
    bias = None if first.bias is None else stacked([x.bias for x in parts])
    if weight is None or (bias is None) != (first.bias is None):
        return None
    return first._replace(weight=weight, bias=bias)


class Stacking(Converted):
    """It keeps the weights of its `input_projections` end to end, as an RNN flattens its own."""

    @property
    def input_projections(self) -> tuple[str, ...]:
        raise NotImplementedError

    def stack_weights(self) -> None:
        children = [getattr(self, name) for name in self.input_projections]
        linears = [getattr(child, "base_layer", child) for child in children]
        if all(type(linear) is Linear for linear in linears):
            lay_end_to_end([linear.weight for linear in linears])
            if all(linear.bias is not None for linear in linears):
                lay_end_to_end([linear.bias for linear in linears])

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """A move that changes nothing leaves the memory alone, since an optimiser may own it."""
        before = [(x.device, x.dtype) for x in self.parameters()]
        super()._apply(*arguments, **keywords)
        if before != [(x.device, x.dtype) for x in self.parameters()]:
            self.stack_weights()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stacking":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.stack_weights()
        return twin
