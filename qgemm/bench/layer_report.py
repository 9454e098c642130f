"""Checks whole layers, and reports their speed, saved bytes and peak memory."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from qgemm.bench.layers import LAYERS, OURS, Layer
from qgemm.bench.timing import relative_error, wall_seconds
from qgemm.errors import Error
from qgemm.tuning.timing import take_turns

_ROUND_SECONDS = 0.06


def saved_bytes(layer: Layer, name: str) -> int:
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer.forwards[name]()
    weights = {weight.untyped_storage().data_ptr() for weight in layer.weights}
    return sum(size for address, size in sizes.items() if address not in weights)


def peak_bytes(step: Callable[[], object]) -> int:
    """Beyond the inputs, and with the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def show_kernels(name: str, step: Callable[[], object], least_us: int = 20) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    print(f"  {name}: {len(kernels)} kernels, of which these take {least_us} us or more")
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.start):
        if kernel.device_time >= least_us:
            print(f"    {kernel.device_time:9.0f} us  {kernel.name[:90]}")


def report(layer: Layer, device: str, warm: bool, profile: bool) -> None:
    errors = [
        relative_error(*pair)
        for peer in layer.peers
        for pair in zip(layer.step(OURS), layer.step(peer), strict=True)
    ]
    if not all(error < layer.tolerance for error in errors):
        raise Error(f"qgemm differs from its peers by {errors}, so it was not timed")
    print(f"  largest relative error {max(errors):.1e}; target: {layer.target}")
    if warm:
        return
    steps = {name: partial(layer.step, name) for name in (OURS, *layer.peers)}
    repeats = max(2, round(_ROUND_SECONDS / wall_seconds(steps[OURS], 2, device)))
    timers = {name: partial(wall_seconds, step, repeats, device) for name, step in steps.items()}
    times = take_turns(timers)
    for name, taken in times.items():
        print(f"  {name}: {taken * 1e3:.3f} ms, {taken / times[OURS]:.3f} of qgemm's time")
    measures: dict[str, Callable[[str], int]] = {"saved": partial(saved_bytes, layer)}
    if device == "cuda":
        measures["peak"] = lambda name: peak_bytes(partial(layer.step, name))
    for label, measure in measures.items() if layer.inputs else ():
        sizes = {name: measure(name) for name in layer.forwards}
        ours = sizes.pop(OURS)
        ratios = ", ".join(f"{ours / size:.2f} of {name}'s" for name, size in sizes.items())
        print(f"  {label}: {ours / 2**20:,.1f} MiB, {ratios}")
    for name in steps if profile else ():
        show_kernels(name, steps[name])


def run_layers(names: Sequence[str], warm: bool, profile: bool, tiny: bool) -> bool:
    """One layer's failure does not end the run."""
    device, passed = "cpu" if tiny else "cuda", True
    print("CPU" if tiny else torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in names:
        print(name, flush=True)
        torch.manual_seed(0)
        try:
            with torch.device(device):
                layer = LAYERS[name](tiny)
            report(layer, device, warm, profile)
            del layer  # its memory is needed for the next
        except Exception:
            traceback.print_exc()
            passed = False
    return passed
