"""Scales a matrix and changes its dtype in one pass, at a speed that torch's mixed types lack."""

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.spec import Spec
from qgemm.runtime.modes import is_traced
from qgemm.runtime.rehearsal import takes_kernels
from qgemm.torch.products import product


@epilogue
def _scaled(acc: ql.Value, x: ql.Tile, factor: ql.PerRow) -> ql.Value:
    return x * factor


_SCALED = Spec(epilogue=_scaled)


def scale_rows(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`factor` has one entry, or one for each row of the matrix."""
    rows, columns = x.shape
    factor, out = factor.expand(rows), x.new_empty(x.shape, dtype=dtype)
    if not (takes_kernels(x) and x.numel()) or is_traced((x, factor)):
        return torch.mul(x, factor[:, None], out=out)
    a, b = (x.new_empty(shape, dtype=torch.bfloat16) for shape in ((rows, 0), (0, columns)))
    return product(_SCALED, {"a": a, "b": b, "x": x, "factor": factor, "out": out})
