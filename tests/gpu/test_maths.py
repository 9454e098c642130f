import pytest
import torch
from extremes import FUNCTIONS, assert_like_torch, extremes
from harness import DEVICE, assert_close, in_float64, offsets, operands, rand, run

import qgemm
import qgemm.language as ql
from qgemm import Spec

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]


@pytest.mark.parametrize("names", [list(FUNCTIONS)[:7], list(FUNCTIONS)[7:]], ids=lambda x: x[0])
def test_functions_at_the_extremes(names):
    @qgemm.epilogue
    def each(acc, x: ql.Tile):
        return [FUNCTIONS[name][0](x).to(torch.float32) for name in names]

    tensors = extremes()
    for name, actual in zip(names, run(Spec(epilogue=each), tensors), strict=True):
        assert_like_torch(name, actual, tensors["x"])


@qgemm.epilogue
def draws(acc, x: ql.Tile, seed: ql.Scalar):
    narrow = ql.split_pairs(x)[1]
    rounded = [x.to(dtype, seed=seed) for dtype in (torch.bfloat16, torch.float16)]
    return ql.rand(seed).to(torch.float32), *rounded, ql.dropout(narrow, 0.5, seed)


@pytest.mark.parametrize("ragged", [False, True])
def test_random_bits_are_the_cpus(ragged):
    tensors = operands(150, 160, 256, () if ragged else (3,), (3,)) | {"seed": -(2**61) - 5}
    tensors["x"] = rand(150, 160, dtype=torch.float32) ** 7 / 64  # subnormal halves too
    pins = {"tile": (128, 64), "split_k": 2}
    if ragged:
        tensors |= {"cu_seqlens": offsets([9, 0, 141]), "seed": torch.tensor(2**40, device=DEVICE)}
        pins = {"tile": (16, 128)}
    spec = Spec(epilogue=draws, varlen="m" if ragged else None)
    on_cpu = {name: x.cpu() if torch.is_tensor(x) else x for name, x in tensors.items()}
    for actual, wanted in zip(run(spec, tensors, **pins), qgemm.matmul(spec, on_cpu), strict=True):
        assert torch.equal(actual.cpu(), wanted)


@pytest.mark.runtime
def test_a_second_pass_leaves_prints_out_too(capsys):
    @qgemm.epilogue
    def centred(acc, only_printed: ql.PerRow):
        ql.print("peak", ql.max(acc + only_printed, axis=1, keepdim=True))
        return acc - ql.mean(acc, axis=1, keepdim=True)

    spec, tensors = Spec(epilogue=centred), operands(40, 4200, 64) | {"only_printed": rand(40)}
    actual = qgemm.matmul(spec, tensors)
    assert not capsys.readouterr().out
    assert_close(actual, qgemm.reference(spec, in_float64(tensors)))
