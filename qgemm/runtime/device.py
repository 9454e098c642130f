"""The GPU under a tensor: which target it is, and whether qgemm can run there."""

import re
import warnings
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from qgemm.errors import DeviceError
from qgemm.planner.target import TARGETS, Target

_OLDEST_DRIVER = {12: (12080, "570"), 13: (13000, "580")}  # by the DSL's CUDA build
_H200_MEMORY = 120 << 30
_PROVEN = ("sm90",)
# Cards whose listed figures beat the driver's: they were measured, or (GB10) the memory is LPDDR.
_AS_LISTED = ("NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA GB10")
_COPY_EFFICIENCY = 0.9  # of the peak bandwidth
_H20_FLOPS_PER_CYCLE = 1024  # from its 148 TFLOP/s; no driver reports the tensor cores' rate


class Figures(NamedTuple):
    """As the driver reports them, or 0."""

    smem_bytes: int = 0
    l2_bytes: int = 0
    clock_khz: int = 0
    memory_clock_khz: int = 0
    bus_bits: int = 0


def driver_version() -> int:
    try:
        from cuda.bindings import driver

        status, version = driver.cuDriverGetVersion()
    except (ImportError, OSError, RuntimeError):
        return 0
    return version if int(status) == 0 else 0


def _figures(index: int) -> Figures:
    from cuda.bindings import driver

    def read(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        status, value = driver.cuDeviceGetAttribute(attribute, driver.cuDeviceGet(index)[1])
        return value if int(status) == 0 else 0

    return Figures(
        read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        read("L2_CACHE_SIZE"),
        read("CLOCK_RATE"),
        read("MEMORY_CLOCK_RATE"),
        read("GLOBAL_MEMORY_BUS_WIDTH"),
    )


def check_driver(version: int, dsl_cuda_major: int) -> None:
    needed, release = _OLDEST_DRIVER[dsl_cuda_major]
    if version < needed:
        found = f"one for CUDA {release_text(version)}" if version else "none"
        raise DeviceError(
            f"qgemm needs an NVIDIA driver for CUDA {release_text(needed)} or "
            f"later (release {release} and up), and found {found}"
        )


def describe_gpu(
    name: str, capability: tuple[int, int], sms: int, memory: int, figures: Figures | None = None
) -> Target:
    """The nearest listed target, with this GPU's figures. Tuned plans are filed under its name."""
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
    listed = TARGETS[known[capability]]
    if name in _AS_LISTED and sms == listed.sms:
        return listed
    figures = figures or Figures()
    peak = 2 * figures.memory_clock_khz / 1e3 * figures.bus_bits / 8  # two transfers a clock
    is_h20 = re.search(r"\bH20\b", name)
    return replace(
        listed,
        sms=sms,
        smem_bytes=figures.smem_bytes or listed.smem_bytes,
        l2_bytes=figures.l2_bytes or listed.l2_bytes,
        hbm_bytes_per_us=_COPY_EFFICIENCY * peak or listed.hbm_bytes_per_us,
        cycles_per_us=figures.clock_khz / 1e3 or listed.cycles_per_us,
        flops_per_cycle=_H20_FLOPS_PER_CYCLE if is_h20 else listed.flops_per_cycle,
    )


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
    """Takes the oldest driver of any DSL build. Loading the first kernel checks for this build."""
    gpu = torch.cuda.get_device_properties(index)
    check_driver(driver_version(), min(_OLDEST_DRIVER))
    capability, sms = (gpu.major, gpu.minor), gpu.multi_processor_count
    return describe_gpu(gpu.name, capability, sms, gpu.total_memory, _figures(index))


def target_for(place: torch.device) -> Target:
    """Tensors that are on no GPU are planned for an H100."""
    if place.type == "cuda" and torch.cuda.is_available():
        return target_of(place.index or 0)
    return TARGETS["h100"]


def local_gpu() -> Target:
    if not torch.cuda.is_available():
        raise DeviceError("no GPU was found")
    return target_of(torch.cuda.current_device())


def release_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
