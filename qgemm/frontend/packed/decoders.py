"""What turns a weight's codes into values in the kernel: a prologue, or a kind of scale."""

from functools import cache
from typing import Any

import qgemm.language as ql
from qgemm.frontend.packed.layout import Layout
from qgemm.frontend.prologue import Prologue

# Each tensor's key in a call, by whether the format is microscaled. Users' names do not start so.
OPERAND_KEYS = {
    True: {"codes": "b", "scales": "b_scale", "global_scale": "b_global_scale"},
    False: {
        "codes": "b",
        "scales": "_packed_scale",
        "zeros": "_packed_zero",
        "levels": "_packed_levels",
        "group_index": "_packed_group",
    },
}


@cache
def spec_fields(layout: Layout) -> dict[str, Any]:
    """The fields of a `Spec` that describe such a `b`."""
    micro = layout.format.micro
    if micro:
        return {"b_dtype": layout.element.name, "b_scale": micro.kind.name, "b_prologue": None}
    dtype = layout.element.name if layout.nibbles else None
    function = _indexed(layout) if layout.indexed else _in_runs(layout)
    function.__name__ = function.__qualname__ = f"packed_{layout.name}"
    return {"b_dtype": dtype, "b_scale": None, "b_prologue": Prologue(function)}


def _value(layout: Layout, codes: ql.Value, scale: ql.Value, zero: ql.Value | None) -> ql.Value:
    if zero is not None:
        return (codes - zero) * scale
    return (codes - layout.format.middle if layout.nibbles else codes) * scale


def _in_runs(layout: Layout) -> Any:
    def integers(codes: ql.Value, _packed_scale: Any, _packed_zero: Any = None) -> ql.Value:
        return _value(layout, codes, _packed_scale, _packed_zero)

    def levels(codes: ql.Value, _packed_scale: Any, _packed_levels: ql.Table) -> ql.Value:
        return _packed_levels[codes] * _packed_scale

    function = levels if layout.format.levels else integers
    by_group = ql.PerColumn if layout.whole_row else ql.Blocks(layout.group_size, 1)
    function.__annotations__ |= {"_packed_scale": by_group, "_packed_zero": by_group}
    return function


def _indexed(layout: Layout) -> Any:
    def integers(
        codes: ql.Value,
        _packed_group: ql.PerRow,
        _packed_scale: ql.Table,
        _packed_zero: ql.Table | None = None,
    ) -> ql.Value:
        at = (*[ql.group_index()] * layout.stacked, _packed_group, ql.column_index())
        zero = None if _packed_zero is None else _packed_zero[at]
        return _value(layout, codes, _packed_scale[at], zero)

    return integers
