"""Fused matrix products from a small Python spec, lowered to CuTe-DSL kernels."""

from qgemm import epilogues, language
from qgemm.api import compile, matmul, plan
from qgemm.errors import DeviceError, Error, PlanError, SpecError
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.spec import Spec
from qgemm.planner.plan import Plan
from qgemm.quantization import dequantize, quantize
from qgemm.reference import reference
from qgemm.routing import Routing, combine, route
from qgemm.runtime.kernel import Kernel
from qgemm.tuning import autotune
from qgemm.version import VERSION as __version__

__all__ = [
    "DeviceError", "Error", "Kernel", "Plan", "PlanError", "Routing", "Spec", "SpecError",
    "__version__", "autotune", "combine", "compile", "dequantize", "epilogue", "epilogues",
    "language", "matmul", "plan", "quantize", "reference", "route",
]  # fmt: skip
