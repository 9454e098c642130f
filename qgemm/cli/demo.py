"""`qgemm demo`: plans, compiles and runs one product."""

import argparse

import torch

import qgemm
from qgemm.bench.timing import relative_error
from qgemm.runtime.device import target_of
from qgemm.tuning.timing import race

_SIZE, _CPU_SIZE = 4096, 256


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)


def _why_no_gpu() -> str | None:
    if not torch.cuda.is_available():
        return "No GPU was found"
    try:
        target_of(torch.cuda.current_device())
    except qgemm.DeviceError as error:
        return f"No usable GPU: {error}"
    return None


def _operands(size: int, device: str) -> dict[str, torch.Tensor]:
    a, weight = (torch.randn(size, size, device=device, dtype=torch.bfloat16) for _ in range(2))
    return {"a": a, "b": weight.mT}


def _run(options: argparse.Namespace) -> None:
    spec, no_gpu = qgemm.Spec(), _why_no_gpu()
    if no_gpu:
        print(f"{no_gpu}. The kernel is planned and compiled for an H100, but not run.\n")
    tensors = _operands(_SIZE, "meta" if no_gpu else "cuda")
    plan = qgemm.plan(spec, tensors)
    print(plan.explain(), end="\n\n")
    print(f"Compiled: {qgemm.compile(plan).resources.describe()}")

    if no_gpu:
        tensors = _operands(_CPU_SIZE, "cpu")
    exact = tensors["a"].double() @ tensors["b"].double()
    error = relative_error(qgemm.matmul(spec, tensors), exact)
    on_cpu = f"the reference on the CPU, at size {_CPU_SIZE}"
    where = on_cpu if no_gpu else torch.cuda.get_device_name()
    print(f"Ran {where}: relative error {error:.1e} against float64")
    if not no_gpu:
        torch.matmul(*tensors.values())
        contenders = {"qgemm": lambda t: qgemm.matmul(spec, t), "torch": lambda t: t["a"] @ t["b"]}
        for name, us in race(contenders, [_operands(_SIZE, "cuda") for _ in range(3)] * 5).items():
            print(f"  {name}  {us:6.1f} us  {2 * _SIZE**3 / us / 1e6:4.0f} TFLOP/s")
