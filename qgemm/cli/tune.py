"""`qgemm tune`: autotuning on random tensors."""

import argparse

import torch

import qgemm
from qgemm.cli.product import DescribedProduct, add_product
from qgemm.cli.values import count, table
from qgemm.environment import tuning_file
from qgemm.runtime.device import local_gpu
from qgemm.testing.samples import Sampler
from qgemm.tuning.autotuner import CANDIDATES, time_candidates


def add_options(parser: argparse.ArgumentParser) -> None:
    add_product(parser)
    parser.add_argument(
        "--candidates", type=count, default=CANDIDATES, metavar="N", help="how many plans to time"
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    product = DescribedProduct(options)
    template, metas = product.template, product.metas()
    try:
        target = local_gpu()
    except qgemm.DeviceError as error:
        raise qgemm.DeviceError(f"tuning times kernels, but {error}") from None
    product.plan(target.name)  # a bad product is refused before any allocation
    try:
        tensors = Sampler(template, product.sizes, 0, "cuda").tensors(metas)
        timings = time_candidates(template.spec, tensors, options.candidates)
    except torch.OutOfMemoryError:
        raise qgemm.DeviceError("the product's tensors do not fit in the GPU's memory") from None
    rows = [(f"{us:.1f}", f"{plan.predicted_us:.1f}", str(plan.pins)) for plan, us in timings]
    print(table([("measured us", "predicted us", "pins"), *rows], right=[0, 1]))
    print(f"\nmatmul will use the first on this {target.name}; the tuning file is {tuning_file()}")
