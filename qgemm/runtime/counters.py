"""The counters of atomic schedulers and split tiles. Every launch leaves them at zero.

Launches on one stream share them, and so do those that one capture records on one stream. They come
from the driver, and are never freed: a graph may replay at any time, and `torch.compile` refuses a
live allocation in the pool of its graphs.
"""

from typing import Any

import torch

from qgemm.errors import DeviceError

_LEAST = 4096

_held: dict[tuple[int, int, int], tuple[int, int]] = {}  # the address, and how many


def _call(function: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"{function} failed with {status.name}, while making a launch's counters")
    return results


def _allocate(device: int, stream: int, count: int) -> int:
    from cuda.bindings.driver import CUstreamCaptureMode

    relaxed = CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    (mode,) = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:  # a new thread has no context yet
        _call("cuCtxSetCurrent", *_call("cuDevicePrimaryCtxRetain", *_call("cuDeviceGet", device)))
        (address,) = _call("cuMemAlloc", 4 * count)
        _call("cuMemsetD32Async", address, 0, count, stream)
    finally:
        _call("cuThreadExchangeStreamCaptureMode", mode)
    return int(address)


def counters(device: int, stream: int, count: int) -> int:
    """The address of at least `count`, for a launch on the current stream."""
    capturing = torch._C._cuda_isCurrentStreamCapturing()
    key = (device, stream, int(_call("cuStreamGetCaptureInfo", stream)[1]) if capturing else -1)
    address, available = _held.get(key, (0, 0))
    if available < count:
        available = max(count, 2 * available, _LEAST)
        address = _allocate(device, stream, available)
        _held[key] = address, available
    return address
