"""The planner's time for a fused product, and an estimate of torch's for a plain one."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from qgemm.frontend.call import Call, check_call
from qgemm.frontend.spec import Spec
from qgemm.frontend.storage import STRICTEST_ALIGNMENT
from qgemm.planner.plan import Plan
from qgemm.planner.target import Target
from qgemm.runtime.portfolios import shared_plan, shared_problem
from qgemm.torch.backend.nodes import hint_of, is_tensor, value_of

# torch's products beside qgemm's, at the cautious end of docs/performance.md.
_FEW_ROWS = 192
_FEW_ROWS_US = 2.0  # more
_GROUPED_SHARE = 1.1
_TIE_SHARE = 0.99


def stand_in(node: Node) -> Any:
    """A meta tensor or a number, with the sizes of the call that is being compiled."""
    value = value_of(node)
    if not is_tensor(node):
        return hint_of(value)
    shape, strides = (list(map(hint_of, sizes)) for sizes in (value.shape, value.stride()))
    offset = hint_of(value.storage_offset()) % STRICTEST_ALIGNMENT
    reach = offset + 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(reach, dtype=value.dtype, device="meta").as_strided(shape, strides, offset)


def check(spec: Spec, arguments: Mapping[str, Node]) -> Call:
    return check_call(spec, {name: stand_in(node) for name, node in arguments.items()})


def plan_of(call: Call, target: Target) -> Plan:
    return shared_plan(shared_problem(call, target)[0], target)


def own_us(plan: Plan) -> float:
    """Without the learned correction, which a product may have and its fused form lack."""
    return plan.predicted_us - plan.estimate.us + plan.estimate.modelled_us


def torch_us(plain: Plan) -> float:
    """From qgemm's plan for the product without an epilogue. torch makes none of its copies."""
    problem, us = plain.problem, plain.estimate.modelled_us
    if problem.desc.varlen:
        return us * _GROUPED_SHARE + _FEW_ROWS_US
    return us + _FEW_ROWS_US if problem.m * problem.batches <= _FEW_ROWS else us * _TIE_SHARE


def least_loss_us(plain: Call, target: Target) -> float:
    """What qgemm's product surely loses to torch's. It spares planning what cannot gain."""
    shapes = plain.shapes
    rows = shapes.m * math.prod(shapes.batch)
    if plain.spec.varlen or rows <= _FEW_ROWS:
        return -math.inf
    peak = 2 * target.flops_per_cycle * target.sms * target.cycles_per_us  # of FP8
    return (1 - _TIE_SHARE) * 2 * rows * shapes.n * shapes.k / peak
