"""The GPU under a tensor: which target it is, and whether qgemm can run there."""

import warnings
from dataclasses import replace
from functools import cache
from importlib import metadata

import torch

from qgemm.errors import DeviceError
from qgemm.planner.target import TARGETS, Target

_OLDEST_DRIVER = {12: (12080, "570"), 13: (13000, "580")}  # by the DSL's CUDA build
_H200_MEMORY = 120 << 30
_PROVEN = ("sm90",)


def driver_version() -> int:
    try:
        from cuda.bindings import driver

        status, version = driver.cuDriverGetVersion()
    except (ImportError, OSError, RuntimeError):
        return 0
    return version if int(status) == 0 else 0


def _dsl_cuda_major() -> int:
    try:
        metadata.version("nvidia-cutlass-dsl-libs-cu12")
    except metadata.PackageNotFoundError:
        return 13
    return 12


def check_driver(version: int, dsl_cuda_major: int) -> None:
    needed, release = _OLDEST_DRIVER[dsl_cuda_major]
    if version < needed:
        found = f"one for CUDA {version // 1000}.{version % 1000 // 10}" if version else "none"
        raise DeviceError(
            f"qgemm needs an NVIDIA driver for CUDA {needed // 1000}.{needed % 1000 // 10} or "
            f"later (release {release} and up), and found {found}"
        )


def describe_gpu(name: str, capability: tuple[int, int], sms: int, memory: int) -> Target:
    known = {
        (9, 0): "h200" if memory > _H200_MEMORY else "h100",
        (10, 0): "b200",
        (10, 3): "b300",
        (12, 0): "rtx5090" if "GeForce" in name else "rtxpro6000",
        (12, 1): "spark",
    }
    if capability not in known:
        raise DeviceError(
            f"{name} has compute capability {capability[0]}.{capability[1]}; qgemm needs a Hopper "
            "GPU (9.0) or a Blackwell one (10.0, 10.3, 12.0 or 12.1)"
        )
    return replace(TARGETS[known[capability]], sms=sms)


@cache
def warn_if_unproven(arch: str) -> None:
    """Once in a process."""
    if arch not in _PROVEN:
        warnings.warn(
            f"qgemm's {arch} kernels have never run on {arch} hardware; run `qgemm selftest` to "
            "check them on this GPU, and please report what it prints",
            stacklevel=2,
        )


@cache
def target_of(index: int) -> Target:
    gpu = torch.cuda.get_device_properties(index)
    target = describe_gpu(
        gpu.name, (gpu.major, gpu.minor), gpu.multi_processor_count, gpu.total_memory
    )
    check_driver(driver_version(), _dsl_cuda_major())
    return target
