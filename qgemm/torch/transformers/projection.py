"""A linear layer as the operands of a product, and modules that stack several."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from qgemm.frontend.packed.weight import PackedWeight
from qgemm.frontend.spec import Spec
from qgemm.torch.fp8_weights import fp8_copy
from qgemm.torch.modules import Linear
from qgemm.torch.packed import PackedLinear
from qgemm.torch.products import product
from qgemm.torch.transformers import epilogues
from qgemm.torch.transformers.adapters import Adapter, base_layer, read_lora, second_product
from qgemm.torch.transformers.stacking import join_packed, lay_end_to_end, stacked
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


PROJECTION = Specs.of(epilogues.projection)


class Projection(NamedTuple):
    weight: Any  # a tensor or a PackedWeight, (n, k)
    bias: Tensor | None
    fp8: bool
    constant: bool  # as `Spec.constant_b`
    adapters: tuple[Adapter, ...]
    fp8_copy: dict[str, Tensor]  # which `quantize_once` made, and takes the weight's place

    @property
    def is_packed(self) -> bool:
        return isinstance(self.weight, PackedWeight)

    def spec(self, specs: Specs) -> Spec:
        return specs.early if self.constant else specs.waiting

    def operands(self, rows: Rows | None) -> dict[str, Any]:
        """Without rows, those of a chain's second product."""
        tensors = {"b": self.weight if self.is_packed else self.weight.mT, "bias": self.bias}
        tensors |= self.fp8_copy
        if rows is None:
            return tensors
        if self.adapters:
            x = rows.values.bfloat16() if self.fp8 and rows.values.itemsize > 2 else rows.values
            tensors |= second_product(x, self.adapters, self.weight.shape[0])
        return tensors | {"a": rows.values, "mean_square": rows.mean_square}

    def multiply(self, specs: Specs, rows: Rows, **arguments: Any) -> Any:
        return product(self.spec(specs), self.operands(rows) | arguments, fp8=self.fp8)


def read_projection(module: Any, constant: bool = False) -> Projection | None:
    """None unless calling the module would do nothing but this product."""
    adapters: tuple[Adapter, ...] | None = ()
    if type(module) is not Linear and type(module) is not PackedLinear:
        if (adapters := read_lora(module)) is None:
            return None
        module = module.base_layer
    weight: Any
    if type(module) is PackedLinear:
        weight, fp8 = module.weight, False
    elif type(module) is Linear and is_dense(module.weight):
        weight, fp8 = module.weight, module.fp8
    else:
        return None
    plain = is_untouched(module) and is_dense(module.bias)
    narrow = fp8_copy(module, "weight", weight)
    return Projection(weight, module.bias, fp8, constant, adapters or (), narrow) if plain else None


def read_projections(parent: nn.Module, names: Sequence[str], constant: bool) -> Any:
    """All of them, or None."""
    found = [read_projection(getattr(parent, name), constant) for name in names]
    return None if any(x is None for x in found) else found


def stack(parts: Sequence[Projection]) -> Projection | None:
    """One projection that gives their results side by side, if that copies no weight."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(x.fp8_copy for x in parts):
        return None
    if any(x.fp8 != first.fp8 or (x.bias is None) != (first.bias is None) for x in parts):
        return None
    weight = stacked([x.weight for x in parts])
    bias = None if first.bias is None else stacked([x.bias for x in parts])
    if weight is None or (bias is None) != (first.bias is None):
        return None
    adapters, start = [], 0
    for part in parts:
        adapters += [adapter._replace(first_column=start) for adapter in part.adapters]
        start += part.weight.shape[0]
    return first._replace(weight=weight, bias=bias, adapters=tuple(adapters))


class Stacking(Converted):
    """It keeps the weights of its `input_projections` end to end, as an RNN flattens its own."""

    @property
    def input_projections(self) -> tuple[str, ...]:
        raise NotImplementedError

    def stack_weights(self) -> None:
        linears = [base_layer(getattr(self, name)) for name in self.input_projections]
        if all(type(linear) is Linear for linear in linears):
            lay_end_to_end([linear.weight for linear in linears])
        elif all(type(linear) is PackedLinear for linear in linears):
            join_packed(linears)
        else:
            return
        lay_end_to_end([linear.bias for linear in linears])

    def _placement(self) -> list[tuple[Any, ...]]:
        return [(x.device, x.dtype) for x in (*self.parameters(), *self.buffers())]

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """A move that changes nothing leaves the memory alone, since an optimiser may own it."""
        before = self._placement()
        super()._apply(*arguments, **keywords)
        if before != self._placement():
            self.stack_weights()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stacking":
        """Unpickling cannot do the same: torch may fill storages later, or share them."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.stack_weights()
        return twin
