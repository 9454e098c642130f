"""Small cases of each mode under compute-sanitizer, each tensor in an allocation of its own."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from harness import ints, offsets, operands, rand
from scaled import scaled_product

import qgemm
from qgemm import Spec, epilogues

pytestmark = [pytest.mark.gpu, pytest.mark.runtime]


def products(mode):
    wrong = ints([-5, 2**31 - 1, 3, 90])
    index = torch.randint(-2, 45, (77,), device="cuda")
    for cu_seqlens in (offsets([1, 0, 70], 3), wrong):
        grouped = {"cu_seqlens": cu_seqlens, "batch_order": cu_seqlens[1:].clone()}
        gather = {"a_index": index} if mode.startswith("gather") else {}
        if mode in ("m", "gather m"):
            tensors = operands(40 if gather else 77, 48, 72, b_batch=(3,)) | grouped | gather
            tensors |= {"bias": rand(3, 48), "target": index}
            yield Spec(varlen="m", gather=bool(gather), epilogue=epilogues.cross_entropy), tensors
            tensors["c"] = rand(77, 48)
            del tensors["target"]
            yield Spec(varlen="m", gather=bool(gather)), tensors
        elif mode in ("k", "gather k"):
            tensors = {"a": rand(24, 40 if gather else 77, order="col"), "b": rand(77, 48)}
            yield Spec(varlen="k", gather=bool(gather)), tensors | grouped | gather
        elif mode == "scaled":
            for formats in ("fp8 blocks", "nvfp4"):
                for shape in ("gather m", "k"):
                    fields, tensors, *_ = scaled_product(formats, shape)
                    yield (
                        Spec(**fields),
                        tensors | {"cu_seqlens": torch.cat([cu_seqlens, cu_seqlens[:1]])},
                    )
        elif mode == "masked":
            yield Spec(varlen="masked"), operands(77, 48, 72, (4,), (4,)) | {"counts": cu_seqlens}
        elif mode == "scatter":
            yield (
                Spec(scatter=True),
                operands(77, 45, 72) | {"out_index": index, "out": rand(40, 45)},
            )
        else:
            yield (
                Spec(symmetric=True),
                operands(200, 200, 72) | {"c": rand(200, 200), "bias": rand(200)},
            )


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    "mode", ["m", "gather m", "k", "gather k", "masked", "scatter", "symmetric", "scaled"]
)
def test_memcheck_is_clean(mode):
    for spec, tensors in products(mode):  # so that the slow run finds them compiled
        qgemm.matmul(spec, tensors)
    command = ["compute-sanitizer", "--report-api-errors", "no", "--kernel-name", "kns=qgemm"]
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": paths}
    report = subprocess.run(
        [*command, sys.executable, __file__, mode], env=environment, capture_output=True, text=True
    )
    assert "launched" in report.stdout and "ERROR SUMMARY: 0 errors" in report.stdout, (
        report.stdout + report.stderr
    )


if __name__ == "__main__":
    for spec, tensors in products(sys.argv[1]):
        qgemm.matmul(spec, tensors)
    torch.cuda.synchronize()
    print("launched")
