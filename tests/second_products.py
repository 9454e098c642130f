"""Second products for the tests."""

import torch
from harness import rand

import qgemm
from qgemm.frontend.call import check_call


def with_second(spec, tensors, rank=16, dtype=torch.bfloat16, shared=False):
    """Adds a2 and b2, whose product is of order one."""
    shapes = check_call(qgemm.Spec(**vars(spec) | {"scatter": False}), _inputs(tensors)).shapes
    a2 = rand(*shapes.batch, shapes.m, rank, dtype=dtype)
    groups = () if shared else shapes.groups
    b2 = rand(*groups, rank, shapes.n, dtype=dtype, order="col", scale=max(rank, 1) ** -0.5)
    return tensors | {"a2": a2, "b2": b2}


def _inputs(tensors):
    return {name: x for name, x in tensors.items() if name not in ("out", "out_index")}
