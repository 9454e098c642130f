"""`qgemm profile`: a kernel's timeline, on random tensors."""

import argparse
from pathlib import Path

import torch

import qgemm
from qgemm.cli.product import DescribedProduct, add_pins, add_product
from qgemm.runtime.device import local_gpu
from qgemm.testing.samples import Sampler


def add_options(parser: argparse.ArgumentParser) -> None:
    add_product(parser)
    add_pins(parser)
    add = parser.add_argument_group("output").add_argument
    add("--html", type=Path, metavar="FILE", help="also write a page with the timeline")
    add("--trace", type=Path, metavar="FILE", help="also write a Chrome trace, for Perfetto")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    product = DescribedProduct(options)
    template, metas = product.template, product.metas()
    try:
        target = local_gpu()
    except qgemm.DeviceError as error:
        raise qgemm.DeviceError(f"profiling runs the kernel, but {error}") from None
    plan = product.plan(target.name)  # a bad product is refused before any allocation
    try:
        tensors = Sampler(template, product.sizes, 0, "cuda").tensors(metas)
        profile = qgemm.profile(template.spec, tensors, plan)
    except torch.OutOfMemoryError:
        raise qgemm.DeviceError("the product's tensors do not fit in the GPU's memory") from None
    print(profile)
    if options.html:
        options.html.write_text(profile.to_html(), encoding="utf-8")
    if options.trace:
        options.trace.write_text(profile.to_chrome_trace(), encoding="utf-8")
