"""A module that holds `PackedWeight`s: as buffers, and in state dicts in their plain form."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qgemm.errors import SpecError
from qgemm.frontend.packed import state
from qgemm.frontend.packed.layout import plain_form
from qgemm.frontend.packed.weight import PackedWeight, finish_writing, pack, settled


class PackedModule(nn.Module):
    """Buffers let torch move, export and capture the tensors, as it does any module's."""

    _packed: dict[str, PackedWeight]

    def hold(self, name: str, weight: PackedWeight) -> None:
        if not isinstance(weight, PackedWeight):
            raise SpecError(
                f"{name} is a {type(weight).__name__}; it needs to be a qgemm.PackedWeight"
            )
        held = vars(self).setdefault("_packed", {})
        for part in held[name].parts if name in held else ():
            delattr(self, f"{name}_{part}")
        for part, tensor in weight.parts.items():
            self.register_buffer(f"{name}_{part}", tensor, persistent=False)
        held[name] = weight

    def held(self, name: str) -> PackedWeight:
        """Of the buffers that the module has now: torch, or an offloading hook, may swap them."""
        weight, buffers = self._packed[name], self._buffers
        tensors: Any = {part: buffers[f"{name}_{part}"] for part in weight.parts}
        if is_compiling() or type(tensors["codes"]) is not Tensor:
            return PackedWeight(weight.layout, tensors)
        if any(map(operator.is_not, tensors.values(), weight.parts.values())):
            weight = settled(weight.layout, tensors)
            self._packed = self._packed | {name: weight}  # a shallow copy may share the dict
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast of the module leaves the scales alone, since rounding them changes the weight."""
        own = {id(x) for name in self._packed for x in self.held(name).parts.values()}

        def without_cast(tensor: Tensor) -> Tensor:
            if id(tensor) in own and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(without_cast, recurse)
        for name in self._packed:
            self.held(name)  # waits for the copies now, and not in a later call
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name in self._packed:
            weight = self.held(name)
            for key, tensor in state.write_state(plain_form(weight.layout, weight.parts)).items():
                destination[f"{prefix}{name}.{key}"] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        stored: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        assign = metadata.get("assign_to_params_buffers", False)
        for name in self._packed:
            start = f"{prefix}{name}."
            tensors = {key: stored.pop(start + key) for key in state.KEYS if start + key in stored}
            if not tensors:
                missing += [start + key for key in (state.HEADER, "codes", "scales")]
                continue
            try:
                self._load(name, tensors, assign)
            except SpecError as error:  # torch raises them all together
                errors.append(f"{prefix}{name}: {error}")
        super()._load_from_state_dict(stored, prefix, metadata, strict, missing, unexpected, errors)

    def _load(self, name: str, tensors: dict[str, Any], assign: bool) -> None:
        old, new = self.held(name), pack(state.read_state(tensors))
        if new.shape != old.shape:
            raise SpecError(f"it has shape {tuple(new.shape)}; the module needs {tuple(old.shape)}")
        if assign:
            return self.hold(name, new)
        if old.device.type == "meta" and new.device.type != "meta":
            warnings.warn(f"{name} stays on the meta device; pass assign=True", stacklevel=2)
        if _structure(new) != _structure(old):
            return self.hold(name, new.to(old.device))
        with torch.no_grad():  # in place, so that a captured graph sees the new weight
            for part, tensor in old.parts.items():
                tensor.copy_(new.parts[part])
        finish_writing(old.parts["codes"])


def _structure(weight: PackedWeight) -> tuple[Any, ...]:
    return weight.layout, {part: (x.shape, x.dtype) for part, x in weight.parts.items()}
