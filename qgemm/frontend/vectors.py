"""1-D operands, as `torch.matmul` takes them: `a` is one row, and `b` one column.

The product runs on matrices. Its results, `out` and the epilogue's tensors lack the added axes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.formats.dtypes import Kind
from qgemm.frontend.formats.scale_kinds import scale_kind
from qgemm.frontend.ir.program import Output
from qgemm.frontend.memory import map_outputs, with_given_outputs
from qgemm.frontend.second_product import second_keys
from qgemm.frontend.spec import Spec

# The operands that give a tensor its last dimensions: `a` its rows, and `b` its columns.
_AXES = {"tile": "ab", "blocks": "ab", "per_row": "a", "per_column": "b"}
_AXES |= {"top": "a-", "scalar": "", "table": ""}


def has_vectors(spec: Any, tensors: Any) -> bool:
    """False for a malformed call, whose fault the checks will name."""
    if not isinstance(tensors, Mapping):
        return False
    a, b = tensors.get("a"), tensors.get("b")
    operands = isinstance(a, Tensor) and isinstance(b, Tensor) and 1 in (a.dim(), b.dim())
    return operands and isinstance(spec, Spec)


def as_matrices(spec: Spec, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    return _AsMatrices(spec, tensors).tensors if has_vectors(spec, tensors) else tensors


def through_matrices(
    product: Callable[[dict[str, Any]], Any], spec: Spec, tensors: Mapping[str, Any]
) -> Any:
    matrices = _AsMatrices(spec, tensors)
    try:
        results = product(matrices.tensors)
    except SpecError as error:
        raise SpecError(f"{error} (a 1-D a counts as one row, and a 1-D b as one column)") from None
    return with_given_outputs(map_outputs(matrices.squeezed, results), tensors)


class _AsMatrices:
    def __init__(self, spec: Spec, tensors: Mapping[str, Any]) -> None:
        given = {name: value for name, value in tensors.items() if value is not None}
        a, b = given["a"], given["b"]
        self._vectors = [name for name in "ab" if given[name].dim() == 1]
        integers = a.dtype == b.dtype == torch.int8 and not (
            spec.a_scale or spec.b_scale or spec.a_prologue or spec.b_prologue
        )
        accumulator: Kind = "int" if integers else "float"
        program = spec.epilogue.trace(given, frozenset(given), accumulator).program
        self._outputs = program.outputs
        for name in self._vectors:
            if obstacle := _obstacle(name, spec, program.outputs):
                raise SpecError(
                    f"{name} has shape {tuple(given[name].shape)}; with {obstacle} it needs at "
                    "least two dimensions"
                )

        self.tensors = dict(tensors)
        self.tensors |= {x: given[x].unsqueeze(0 if x == "a" else 1) for x in self._vectors}
        batched = max(a.dim(), b.dim()) > 2
        for name, node in program.arguments.items():
            value = given.get(name)
            if not isinstance(value, Tensor):
                continue
            # Without a batch, a `PerRow` or `PerColumn` of one element has its axis already.
            if batched or node.op in ("tile", "blocks") or value.dim() == 0:
                self.tensors[name] = self._unsqueezed(value, _AXES[node.op])
        for name in second_keys(spec, given):
            if name[0] in self._vectors and isinstance(given.get(name), Tensor):
                self.tensors[name] = self._unsqueezed(given[name], "a-" if name == "a2" else "b")
        if "out" in given:
            self.tensors["out"] = map_outputs(self._unsqueezed_output, given["out"])

    def _added(self, axes: str) -> list[int]:
        """Counted from the end, last first."""
        return [-1 - i for i, name in enumerate(reversed(axes)) if name in self._vectors]

    def _unsqueezed(self, tensor: Tensor, axes: str) -> Tensor:
        for axis in self._added(axes):
            tensor = tensor.unsqueeze(max(axis, -1 - tensor.dim()))
        return tensor

    def _unsqueezed_output(self, position: int, out: Tensor) -> Tensor:
        if position >= len(self._outputs):
            return out
        return self._unsqueezed(out, _AXES[self._outputs[position].role])

    def squeezed(self, position: int, result: Tensor) -> Tensor:
        added = self._added(_AXES[self._outputs[position].role])
        return result.squeeze(added) if added else result


def _obstacle(name: str, spec: Spec, outputs: tuple[Output, ...]) -> str | None:
    """What needs the axis that a 1-D operand lacks."""
    scale = spec.a_scale if name == "a" else spec.b_scale
    obstacles = {
        f"varlen={spec.varlen!r}": spec.varlen,
        f"{name}_prologue": getattr(spec, f"{name}_prologue"),
        "symmetric=True": spec.symmetric,
        "gather=True": spec.gather and name == "a",
        "scatter=True": spec.scatter and name == "a",
        f"{name}_scale={scale!r}": scale_kind(scale).height,
        "a quantised result": any(output.quantized for output in outputs),
        "an epilogue that splits or joins columns": name == "b"
        and any(output.columns.exponent for output in outputs),
    }
    return next((text for text, holds in obstacles.items() if holds), None)
