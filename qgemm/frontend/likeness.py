"""Whether one epilogue may stand for another in a compiled graph.

Functions cannot be compared, but what they trace to can. A graph notes the arguments that it traced
its epilogue for, and serves any other that gives the same programs for them.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from qgemm.errors import SpecError
from qgemm.frontend.formats.dtypes import BYTES, Kind, from_name

# Tracing reads only a tensor's dtype, and a graph's own tensors must not be kept.
_STAND_INS = {dtype: torch.empty(0, dtype=dtype, device="meta") for dtype in map(from_name, BYTES)}
_in_graphs: dict[str, "Likeness"] = {}


class Likeness:
    """`likeness[handle]` says if this epilogue may replace that: guards index, but cannot call."""

    def __init__(self, epilogue: Any) -> None:
        self._epilogue = epilogue
        self._uses: dict[Hashable, tuple[dict[str, Any], Kind]] = {}
        self._answers: dict[tuple[str, int], bool] = {}

    def note(self, constants: Hashable, arguments: Mapping[str, Any]) -> None:
        """Records a use in a graph. `constants` is a key for the constexprs in `arguments`."""
        epilogue, given = self._epilogue, {}
        kinds: list[Any] = []
        for name in epilogue.keys:
            if (value := arguments.get(name)) is None:
                continue
            if isinstance(value, torch.Tensor):
                kinds.append((name, value.dtype))
                value = _STAND_INS.get(value.dtype)
            else:
                kinds.append((name, type(value), name in epilogue.gates and value == 0))
            given[name] = value
        self._uses[constants, "float", *kinds] = given, "float"
        held = {getattr(arguments.get(name), "dtype", None) for name in "ab"}
        if held & {torch.int8, torch.uint8}:
            self._uses[constants, "int", *kinds] = given, "int"
        _in_graphs[epilogue.handle] = self

    def __getitem__(self, handle: str) -> bool:
        if handle == self._epilogue.handle:
            return True
        other = _in_graphs.get(handle)
        if other is None:
            return False
        key = handle, len(other._uses)
        if key not in self._answers:
            self._answers[key] = self._epilogue.keys == other._epilogue.keys and all(
                self._traced(*use) == other._traced(*use) for use in list(other._uses.values())
            )
        return self._answers[key]

    def _traced(self, given: Mapping[str, Any], acc: Kind) -> Any:
        try:
            return self._epilogue.trace(given, frozenset(), acc)
        except SpecError:
            return None
