"""The GPU that the tools run on."""

import torch

from qgemm.errors import DeviceError
from qgemm.planner.target import Target
from qgemm.runtime import device


def local_gpu() -> Target:
    if not torch.cuda.is_available():
        raise DeviceError("no GPU was found")
    return device.target_of(torch.cuda.current_device())


def driver_release() -> str:
    version = device.driver_version()
    return f"{version // 1000}.{version % 1000 // 10}"
