"""The element-wise operations of the epilogue IR: their types, meaning and cost."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from qgemm.frontend.formats.dtypes import Kind
from qgemm.frontend.ir import random_bits


class Op(NamedTuple):
    meaning: Callable[..., torch.Tensor]
    least: Kind  # inputs are promoted to at least this kind
    cycles: int  # issue slots per warp; the special-function unit takes eight a call
    result: Kind | None = None  # None: the kind of the promoted inputs
    commutes: bool = False


def _total(divide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A kernel cannot raise, so an integer division by zero is defined as zero."""

    def meaning(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if y.is_floating_point():
            return divide(x, y)
        return torch.where(y == 0, 0, divide(x, torch.where(y == 0, 1, y)))

    return meaning


OPS = {
    "add": Op(torch.add, "int", 1, commutes=True),
    "sub": Op(torch.sub, "int", 1),
    "mul": Op(torch.mul, "int", 1, commutes=True),
    "div": Op(torch.div, "float", 8),
    "floordiv": Op(_total(partial(torch.div, rounding_mode="floor")), "int", 12),
    "mod": Op(_total(torch.remainder), "int", 12),
    "pow": Op(torch.pow, "float", 60),
    "neg": Op(torch.neg, "int", 1),
    "abs": Op(torch.abs, "int", 1),
    "minimum": Op(torch.minimum, "int", 2, commutes=True),
    "maximum": Op(torch.maximum, "int", 2, commutes=True),
    "lt": Op(torch.lt, "int", 2, "bool"),
    "le": Op(torch.le, "int", 2, "bool"),
    "eq": Op(torch.eq, "int", 2, "bool", commutes=True),
    "ne": Op(torch.ne, "int", 2, "bool", commutes=True),
    "and": Op(torch.bitwise_and, "bool", 2, commutes=True),
    "or": Op(torch.bitwise_or, "bool", 2, commutes=True),
    "xor": Op(torch.bitwise_xor, "bool", 2, commutes=True),
    "not": Op(torch.bitwise_not, "bool", 2),
    "shift_left": Op(torch.bitwise_left_shift, "int", 2),
    "shift_right": Op(torch.bitwise_right_shift, "int", 2),
    "where": Op(torch.where, "bool", 2),
    "exp": Op(torch.exp, "float", 8),
    "exp2": Op(torch.exp2, "float", 8),
    "log": Op(torch.log, "float", 8),
    "sqrt": Op(torch.sqrt, "float", 8),
    "rsqrt": Op(torch.rsqrt, "float", 8),
    "tanh": Op(torch.tanh, "float", 18),
    "erf": Op(torch.erf, "float", 28),
    "sigmoid": Op(torch.sigmoid, "float", 14),
    "logsigmoid": Op(torch.nn.functional.logsigmoid, "float", 28),
    "log2": Op(torch.log2, "float", 8),
    "log1p": Op(torch.log1p, "float", 20),
    "expm1": Op(torch.expm1, "float", 18),
    "sin": Op(torch.sin, "float", 48),
    "cos": Op(torch.cos, "float", 44),
    "floor": Op(torch.floor, "int", 8),
    "ceil": Op(torch.ceil, "int", 8),
    "round": Op(torch.round, "int", 8),
    "sign": Op(torch.sign, "int", 4),
    "detach": Op(torch.detach, "bool", 0),
    "print": Op(lambda x: x, "bool", 0),
    "row_key": Op(random_bits.row_key, "int", 50, "int"),
    "random_bits": Op(random_bits.random_bits, "int", 14, "int"),
    "uniform": Op(random_bits.uniform, "int", 5, "float"),
    "round_randomly": Op(random_bits.round_randomly, "float", 8),
}
BITWISE = ("and", "or", "xor", "not", "shift_left", "shift_right")
