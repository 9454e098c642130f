"""Tells transformers of `experts_implementation="qgemm"`, without importing it, which is slow."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from qgemm.torch.transformers.experts import experts_forward

_MOE = "transformers.integrations.moe"


def _register(moe: Any) -> None:
    if hasattr(moe, "ALL_EXPERTS_FUNCTIONS"):
        moe.ALL_EXPERTS_FUNCTIONS.register("qgemm", experts_forward)


class _AfterImport:
    """A finder that lets the others find the module, and registers once that has run."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _MOE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_register(module: Any) -> None:
                run(module)
                if module.__name__ == _MOE:  # a loader may serve other modules too
                    _register(module)

            spec.loader.exec_module = run_and_register
        return spec


def register_experts() -> None:
    if _MOE in sys.modules:
        _register(sys.modules[_MOE])
    else:
        sys.meta_path.insert(0, _AfterImport())
