"""The operator that a fused product becomes.

Autograd is over by then, so it does without the wrappers that slow each call of `qgemm::matmul`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.call import check_call
from qgemm.frontend.spec import Spec
from qgemm.runtime.dispatch import execute
from qgemm.serialization.operator import from_text

NAME = "qgemm::matmul_fused"


def _decode(spec: str, names: str, values: Sequence[Any]) -> tuple[Spec, dict[str, Any]]:
    return from_text(spec)[0], dict(zip(names.split(), values, strict=True))


def _run(spec: str, names: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return list(execute(*_decode(spec, names, tensors + sizes), None))


def _results(spec: str, names: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    call = check_call(*_decode(spec, names, tensors + [1] * len(sizes)))
    return [result.allocate(call.device) for result in call.results]


torch.library.define(
    NAME,
    "(str spec, str names, Tensor[] tensors, SymInt[] sizes) -> Tensor[]",
    tags=[torch.Tag.flexible_layout],
)
torch.library.impl(NAME, ("cpu", "cuda"), _run)
torch.library.register_fake(NAME, _results)
matmul_fused = torch.ops.qgemm.matmul_fused.default
