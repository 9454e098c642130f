"""Fused matrix products from a small Python spec, lowered to CuTe-DSL kernels."""

import importlib as _importlib
from types import ModuleType as _Module

from qgemm import epilogues, language
from qgemm import plan_methods as _plan_methods  # noqa: F401  (it completes Plan)
from qgemm.api import Kernel, compile, matmul, plan, warm
from qgemm.errors import DeviceError, Error, PlanError, SpecError
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.packed.weight import PackedWeight
from qgemm.frontend.prologue import prologue
from qgemm.frontend.spec import Spec
from qgemm.planner.plan import Plan
from qgemm.profiling.recorder import profile
from qgemm.profiling.result import Profile
from qgemm.quantization import dequantize, quantize
from qgemm.reference import reference
from qgemm.routing import Routing, combine, route
from qgemm.serialization import pickles as _pickles  # noqa: F401  (it registers with pickle)
from qgemm.tuning.autotuner import autotune
from qgemm.version import VERSION as __version__

__all__ = [
    "DeviceError", "Error", "Kernel", "PackedWeight", "Plan", "PlanError", "Profile", "Routing",
    "Spec", "SpecError", "__version__", "autotune", "combine", "compile", "dequantize", "epilogue",
    "epilogues", "language", "matmul", "plan", "profile", "prologue", "quantize", "reference",
    "route", "warm",
]  # fmt: skip


def __getattr__(name: str) -> _Module:
    """`qgemm.torch` registers operators, so it is imported only when it is first used."""
    if name == "torch":
        return _importlib.import_module("qgemm.torch")
    raise AttributeError(f"module 'qgemm' has no attribute {name!r}")
