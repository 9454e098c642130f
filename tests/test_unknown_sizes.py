"""Under torch.compile, sizes that only the run can tell give eager's results."""

from functools import partial

import pytest
import torch
from harness import DEVICE, as_tuple
from torch._dynamo.testing import CompileCounterWithBackend

import qgemm
import qgemm.language as ql
import qgemm.torch as qt
from qgemm import Spec, epilogues

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")
ROWS, WIDTH = 12, 32
RAGGED_M, SCALED = Spec(varlen="m"), Spec(a_scale="1x128", b_scale="128x128")


@qgemm.epilogue
def with_sums(acc, scale: ql.PerRow, c: ql.Tile):
    y = ql.tanh(acc * scale + c)
    return y, ql.sum(y, axis=0), ql.max(y, axis=1)


@qgemm.epilogue
def narrowed(acc):
    return ql.quantize(acc, "1x128", "e4m3")


def ends(x):
    """Three groups of x's rows."""
    return (torch.arange(1, 4) * x.shape[0] // 3).int()


def choices(x):
    weights, ids = x[:, :3].topk(2)
    return ids, weights


def combined(x, w):
    ids, weights = choices(x)
    routing = qgemm.route(ids, 3)
    return qgemm.combine(x[routing.a_index], routing, weights)


def loss(x, w, **options):
    return qt.linear_cross_entropy(x, w[0], x.argmax(1), w[1, 0], **options)


def round_trip(x, w, scale, dtype="e4m3", axis=-1, **ragged):
    values, scales, *whole = qgemm.quantize(x.detach(), scale, dtype, axis, **ragged)
    whole = whole[0] if whole else None
    return qgemm.dequantize(values, scales, scale, dtype, axis, global_scale=whole, **ragged)


def scaled(x, w, kinds, multiply):
    a, a_scale = qgemm.quantize(x.detach(), kinds[0], "e4m3")
    b, b_scale = qgemm.quantize(w[0].detach(), kinds[1], "e4m3", axis=0)
    return multiply(a, b, a_scale, b_scale)


def written(x, w):
    out = x.new_empty(x.shape).detach()
    return qgemm.matmul(Spec(), a=x.detach(), b=w[0].detach(), out=out)


def hooked(layer):
    layer.down_proj.register_forward_hook(lambda module, x, y: 2 * y)
    return layer


def through(layer, shape=lambda x: x):
    routed = isinstance(layer, qt.Experts)
    return lambda x, w: layer(shape(x), *(choices(x) if routed else ()))


scaled_mm = partial(qt.scaled_mm, out_dtype=torch.float32)
CASES = {
    "m": lambda x, w: qgemm.matmul(Spec(), a=x, b=w[0], bias=w[1, 0]),
    "n": lambda x, w: qgemm.matmul(Spec(), a=w[0], b=x.T, bias=x[:, 0]),
    "k": lambda x, w: qgemm.matmul(Spec(epilogue=epilogues.swiglu), a=x.T, b=x),
    "batch": lambda x, w: qgemm.matmul(Spec(), a=x.unflatten(1, (1, WIDTH)), b=w[0]),
    "batches": lambda x, w: qgemm.matmul(Spec(), a=x[:, :, None], b=x[:, None], bias=w[0, 0]),
    "shared_a": lambda x, w: qgemm.matmul(Spec(), a=x, b=w),
    "reductions": lambda x, w: qgemm.matmul(
        Spec(epilogue=with_sums), a=x, b=w[0], scale=x[:, 0], c=x
    ),
    "quantized_output": lambda x, w: qgemm.matmul(
        Spec(epilogue=narrowed), a=x.detach(), b=w[0].detach()
    ),
    "gather": lambda x, w: qgemm.matmul(Spec(gather=True), a=w[0], b=w[1], a_index=x.argmax(1)),
    "gather_from": lambda x, w: qgemm.matmul(
        Spec(gather=True), a=x, b=w[1], a_index=w[0].argmax(1)
    ),
    "masked": lambda x, w: qgemm.matmul(
        Spec(varlen="masked"), a=x.expand(3, -1, -1), b=w, counts=ends(x)
    ),
    "out": written,
    "grouped_m": lambda x, w: qt.grouped_mm(x, w, ends(x)),
    "grouped_n": lambda x, w: qt.grouped_mm(w, x.T, ends(x)),
    "grouped_k": lambda x, w: qt.grouped_mm(x.T, x, ends(x)),
    "chain": lambda x, w: qt.chain(
        Spec(epilogue=epilogues.gelu), {"a": x, "b": w[0]}, Spec(), {"b": w[1]}
    ),
    "newton_schulz": lambda x, w: qt.newton_schulz(x.double(), steps=2),
    "combine": combined,
    "loss": loss,
    "token_losses": partial(loss, reduction="none"),
    "Linear": through(qt.Linear(WIDTH, 8)),
    "Linear_fp8": through(qt.Linear(WIDTH, 8, fp8=True), lambda x: x[None]),
    "GatedMLP": through(qt.GatedMLP(WIDTH, 8, bias=True), lambda x: x[:, None].expand(-1, 2, -1)),
    "GatedMLP_hooked": through(hooked(qt.GatedMLP(WIDTH, 8))),
    "Experts": through(qt.Experts(3, WIDTH, 8)),
    "Experts_fp8": through(qt.Experts(3, WIDTH, 8, fp8=True)),
    "quantize_tensor": partial(round_trip, scale="tensor"),
    "quantize_nvfp4": partial(round_trip, scale="nvfp4", dtype="e2m1"),
    "quantize_along": partial(round_trip, scale="128x128", axis=0),
    "quantize_ragged": lambda x, w: round_trip(x, w, "mx", axis=0, cu_seqlens=ends(x)),
    "scaled_rows": partial(scaled, kinds=("channel", "channel"), multiply=scaled_mm),
    "scaled_blocks": partial(scaled, kinds=("1x128", "128x128"), multiply=scaled_mm),
}


def results_and_gradients(function, x, w, keep):
    results = as_tuple(function(x, w, keep))
    tracked = [result.square().sum() for result in results if result.requires_grad]
    found = torch.autograd.grad(tracked, (x, w), materialize_grads=True) if tracked else ()
    return [tensor.detach().double() for tensor in (*results, *found)]


def check(function, backend="aot_eager"):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    fast = torch.compile(function, fullgraph=True, backend=counter)
    x, w = torch.randn(ROWS, WIDTH), torch.randn(3, WIDTH, WIDTH) / 4
    for rows in (7, 0, 1, ROWS):
        given = x.requires_grad_(), w.requires_grad_(), torch.randperm(ROWS) < rows
        found, eager = (results_and_gradients(f, *given) for f in (fast, function))
        torch.testing.assert_close(found, eager, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(12)
def test_rows_that_a_mask_chooses(name):
    case = CASES[name]
    check(lambda x, w, keep: case(x[keep.nonzero()[:, 0]], w))


def test_sizes_that_only_the_run_shows_to_be_equal():
    layer = qt.Experts(3, WIDTH, 8)

    def function(x, w, keep):
        first, second, third = (x[(keep & keep).nonzero()[:, 0]] for _ in range(3))
        y = layer(first, *choices(second))
        return qt.linear_cross_entropy(y, w[0], third.argmax(1), reduction="sum")

    check(function)


@pytest.mark.parametrize("name", ["combine", "Experts", "grouped_k"])
def test_the_same_code_takes_plain_sizes(name):
    check(lambda x, w, keep: CASES[name](x, w))


def test_a_top_k_that_only_the_run_knows():
    check(lambda x, w, keep: tuple(qgemm.route((x > 0).long()[keep.nonzero()[:, 0]].T, 2)))
