"""The gate of a gated MLP: in the kernel of its first product, or as a pass of its own."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import qgemm.language as ql
from qgemm.errors import SpecError
from qgemm.frontend.epilogue import Epilogue
from qgemm.frontend.spec import Spec
from qgemm.torch.products import product
from qgemm.torch.sharding import is_sharded

Activation = Callable[[ql.Value], ql.Value]


class Gate(Epilogue):
    """`activation(gate) * up` over the halves, or the pairs. An epilogue splits them itself."""

    def __init__(self, activation: Activation, halves: bool = True) -> None:
        if not callable(activation):
            raise SpecError(f"activation is {activation!r}; it needs a function, such as ql.silu")

        def gate(
            acc: ql.Value,
            bias: ql.PerColumn | None = None,
            weight: ql.PerRow | None = None,
            projected: ql.Tile | None = None,
        ) -> Any:
            z = acc if projected is None else acc + projected
            z = z if bias is None else z + bias
            if not isinstance(activation, Epilogue):
                first, second = ql.split_halves(z) if halves else ql.split_pairs(z)
                y = activation(first) * second
            else:
                y = activation(z, halves=halves) if "halves" in activation.keys else activation(z)
            return y if weight is None else y * weight

        super().__init__(gate)
        self._activation, self._halves = activation, halves
        self.shared: dict[tuple[Any, ...], Spec] = {}

    def __reduce__(self) -> Any:
        return Gate, (self._activation,) if self._halves else (self._activation, False)

    def __deepcopy__(self, memo: Any) -> "Gate":
        activation = copy.deepcopy(self._activation, memo)  # it may be an object with state
        return Gate(activation, self._halves)


def gated(spec: Spec, a: Tensor, b: Any, **more: Tensor | None) -> tuple[Spec, dict[str, Any]]:
    """A gate's product. Gates that trace alike get one spec, and so share cached launches."""
    given = {name: tensor for name, tensor in more.items() if tensor is not None}
    gate: Any = spec.epilogue
    if not is_dynamo_compiling():
        key = tuple([(name, tensor.dtype) for name, tensor in given.items()])
        if key not in gate.shared:
            gate.shared[key] = replace(spec, epilogue=gate.trace(given, frozenset(), "float"))
        spec = gate.shared[key]
    return spec, {"a": a, "b": b, **given}


def apply_gate(spec: Spec, projected: Tensor, weight: Any = None) -> Tensor:
    """The gate alone, as a product with an empty K. `weight` is that of the projection, if any."""
    if is_sharded({"projected": projected}):
        return _gate_of_dtensor(spec, projected)
    width = projected.shape[-1]
    if is_sharded({"weight": weight}) and width != weight.shape[0]:
        return _gate_of_shard(spec, projected, weight)
    rows = projected[None] if projected.dim() == 1 else projected.flatten(0, -2)
    a, b = rows.new_empty((rows.shape[0], 0)), rows.new_empty((0, width))
    y = product(*gated(spec, a, b, projected=rows))
    return y.reshape(*projected.shape[:-1], y.shape[-1])


def _gate_of_dtensor(spec: Spec, projected: Any) -> Any:
    """Each rank needs both halves whole."""
    from torch.distributed.tensor import Replicate

    last = projected.dim() - 1
    rows = [
        p if p.is_shard() and not p.is_shard(last) else Replicate() for p in projected.placements
    ]
    y = apply_gate(spec, projected.redistribute(placements=rows).to_local())
    return _from_local(y, projected.device_mesh, rows, (*projected.shape[:-1], y.shape[-1]))


def _gate_of_shard(spec: Spec, local: Tensor, weight: Any) -> Tensor:
    """`ColwiseParallel` gives a gate and its up to different ranks. The result is a shard again."""
    from torch.distributed.tensor import Shard

    mesh, columns = weight.device_mesh, [Shard(local.dim() - 1)]
    if weight.placements[-1] != Shard(0):
        raise SpecError(
            f"gate_up_proj's weight is placed as {weight.placements}, and its output is a shard; "
            "it needs to be a DTensor or whole, as with use_local_output=False"
        )
    mesh = mesh[mesh.mesh_dim_names[-1]] if mesh.ndim > 1 else mesh
    projected = _from_local(local, mesh, columns, (*local.shape[:-1], weight.shape[0]))
    return _gate_of_dtensor(spec, projected).redistribute(placements=columns).to_local()


def _from_local(local: Tensor, mesh: Any, placements: list[Any], shape: tuple[int, ...]) -> Any:
    from torch.distributed.tensor import DTensor

    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
