"""Gradients through prologues, and through weights that the backward pass must dequantise."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from harness import DEVICE, meta, offsets, rand
from prologues import two_bit
from scaled import scaled_product
from torch.utils._python_dispatch import TorchDispatchMode
from training import MODES, assert_near, gradients, launches, leaves, plan_of, product_in

import qgemm
import qgemm.language as ql
import qgemm.torch as qt
from qgemm import PackedWeight, Spec, SpecError, epilogues
from qgemm.frontend.call import check_call

DOUBLE = torch.float64
in_float64 = pytest.mark.skipif(DEVICE == "cuda", reason="kernels take no float64")


@qgemm.prologue
def everything(
    x, row: ql.PerRow, column: ql.PerColumn, tile: ql.Tile, block: ql.Blocks(2, 3), gain: ql.Scalar
):
    place = ql.row_index() - 0.5 * ql.column_index() + 2 * ql.group_index()
    return ql.tanh(x * row + column * tile) * block + gain * ql.sigmoid(0.1 * place)


@qgemm.prologue
def gained(x, gain: ql.Scalar, shift: ql.Scalar = 0.25):
    return ql.sigmoid(x * gain + shift)


@qgemm.epilogue
def squashed(acc, gain: ql.Scalar):
    return ql.tanh(acc * gain)


def arguments_of_everything(name, spec, tensors):
    domain = check_call(spec, tensors).domain(name)
    rows, columns = domain.rows, domain.columns
    shapes = {
        "row": (*domain.leading("per_row"), rows),
        "column": (*domain.leading("per_column"), columns),
        "tile": (rows, columns),
        "block": (*domain.leading("blocks"), -(-rows // 2), -(-columns // 3)),
        "gain": (),
    }
    return {key: rand(*shape, dtype=DOUBLE) for key, shape in shapes.items()}


def follow_the_reference(spec, tensors, names, tolerance, function=qgemm.matmul):
    ours, plain = (
        gradients(partial(f, spec), leaves(tensors, names)) for f in (function, qgemm.reference)
    )
    assert all(gradient.any() for gradient in plain.values())
    assert_near(ours, plain, tolerance)


@in_float64
@pytest.mark.parametrize(
    ("mode", "name"), [(x, name) for x in MODES for name in "ab" if (x, name) != ("k_gather", "a")]
)
def test_every_tensor_of_a_prologue_has_its_gradient(mode, name):
    fields, tensors = product_in(mode, 7, 10, 8)
    tensors |= arguments_of_everything(name, Spec(**fields), tensors)
    spec = Spec(**fields, **{f"{name}_prologue": everything})
    for names in (None, ["a"], ["b"], ["block"]):
        follow_the_reference(spec, tensors, names, 1e-6)


@in_float64
def test_three_functions_that_share_a_tensor_add_their_terms_in_both_derivatives():
    spec = Spec(a_prologue=gained, b_prologue=gained, epilogue=squashed)
    inputs = [rand(*shape, dtype=DOUBLE).requires_grad_() for shape in ((2, 3), (3, 2), ())]

    def product(a, b, gain):
        return qgemm.matmul(spec, a=a * gain, b=b, gain=gain, shift=-0.5)

    assert torch.autograd.gradcheck(product, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


@in_float64
def test_a_backward_pass_that_repeats_the_product_repeats_its_prologues():
    spec = Spec(b_prologue=gained, epilogue=epilogues.cross_entropy)
    tensors = product_in("dense", 7, 10, 8)[1] | {"gain": rand(dtype=DOUBLE)}
    follow_the_reference(spec, tensors | {"target": torch.arange(7)}, None, 1e-6)


@qgemm.prologue
def placed(
    codes, scale: ql.Blocks(64, 1), levels: ql.Table, row: ql.PerRow, all_k: ql.Blocks(999, 8)
):
    return two_bit(codes, scale, levels) * all_k + row * (ql.row_index() % 7)


def two_bit_tensors(*groups, k=200):
    codes = torch.randint(256, (*groups, 24, k // 4), dtype=torch.uint8, device=DEVICE).mT
    floats = {"scale": (*groups, -(-k // 64), 24), "levels": (4,), "row": (k,), "all_k": (1, 3)}
    return {"a": rand(9, k), "b": codes} | {n: rand(*x).float() for n, x in floats.items()}


def compiled(spec, tensors):
    torch.compiler.reset()
    function = torch.compile(lambda t: qgemm.matmul(spec, t), fullgraph=True, backend="aot_eager")
    return function(tensors)


@pytest.mark.parametrize(
    ("ragged", "names", "function"),
    [
        (False, ["a"], qgemm.matmul),
        (False, None, qgemm.matmul),
        (True, ["a"], qgemm.matmul),
        (True, ["scale", "levels"], qgemm.matmul),
        (True, ["a", "scale"], compiled),
    ],
)
def test_slices_of_codes_keep_their_positions_and_blocks(ragged, names, function):
    spec, tensors = Spec(b_dtype="u2", b_prologue=placed), two_bit_tensors(*[3] * ragged)
    if ragged:
        spec, tensors = replace(spec, varlen="m"), tensors | {"cu_seqlens": offsets([3, 0, 5])}
    follow_the_reference(spec, tensors, names, 1e-2, function)


@pytest.mark.parametrize(
    ("formats", "mode", "blocked"),
    [
        ("bf16 by mxfp4", "gather m", False),
        ("fp16 by nvfp4", "masked", True),
        ("fp16 by nvfp4", "k", False),
        ("bf16 by fp8 blocks", "batched", False),
        ("fp16 by int8", "dense", False),
    ],
)
def test_a_passes_its_gradient_through_scaled_weights(formats, mode, blocked):
    fields, tensors, plain, decoded = scaled_product(formats, mode, blocked=blocked)
    tensors["a"], decoded["a"] = tensors["a"].nan_to_num(), decoded["a"].nan_to_num()
    ours = gradients(partial(qgemm.matmul, Spec(**fields)), leaves(tensors, ["a"]))
    wanted = gradients(partial(qgemm.reference, Spec(**plain)), leaves(decoded, ["a"]))
    assert_near(ours, wanted, 1e-2)


class Largest(TorchDispatchMode):
    """The most bytes that any operation allocates for one result."""

    nbytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **keywords or {})
        for x in results if isinstance(results, list | tuple) else [results]:
            if torch.is_tensor(x) and not function.is_view:
                self.nbytes = max(self.nbytes, x.nbytes)
        return results


@pytest.mark.parametrize("format", ["int4", "uint8", "nf4", "mxfp4", "nvfp4"])
def test_a_chain_of_packed_weights_never_holds_one_whole(format):
    up, down = (PackedWeight.quantize(rand(n, 512, scale=0.05), format) for n in (1024, 512))
    x, gate = rand(8, 512).requires_grad_(), Spec(epilogue=epilogues.swiglu)
    y = qt.chain(gate, {"a": x, "b": up}, Spec(), {"b": down})
    with Largest() as largest:
        (ours,) = torch.autograd.grad(y, x, y.detach())
    assert largest.nbytes <= 1024 * 512 * 2 / 4
    hidden = qgemm.reference(gate, {"a": x.float(), "b": up.dequantize().T})
    (wanted,) = torch.autograd.grad(hidden @ down.dequantize().T, x, y.detach().float())
    assert_near({"x": ours}, {"x": wanted}, 2e-2)


def test_a_frozen_weight_takes_two_launches_a_slice_and_no_copy():
    weight = PackedWeight.quantize(rand(8, 4096), "int4")
    weight = PackedWeight(weight.layout, {name: x.to("meta") for name, x in weight.parts.items()})
    x = meta(2048, 4096).requires_grad_()
    y = qgemm.matmul(Spec(), a=x, b=weight)
    with launches() as calls:
        y.backward(torch.empty_like(y))
    assert [call.shapes[:3] for call in calls] == [(1024, 8, 1024), (2048, 1024, 8)] * 4
    assert not any(plan_of(call).problem.copies for call in calls[2:4])


def test_fp8_refuses_a_prologue():
    first, tensors = Spec(a_prologue=gained), {"a": rand(4, 8), "b": rand(8, 8), "gain": 2.0}
    with pytest.raises(SpecError, match="fp8=True cannot be combined with a prologue"):
        qt.chain(first, tensors, Spec(), {"b": rand(8, 8)}, fp8=True)
