"""Packed weights and `route` on the GPU, beside the same on the CPU."""

import copy

import pytest
import torch
from harness import DEVICE, assert_close, offsets, rand, run
from packed_weights import gptq, weight

import qgemm
import qgemm.torch as qt
from qgemm import PackedWeight, Spec
from qgemm.runtime.routing import launch_route
from qgemm.testing.judge import with_exact_weights

pytestmark = pytest.mark.gpu

N, K = 200, 384


def check(spec, tensors, b, slack=1.0, **pins):
    """The reference rounds each weight to 16 bits, as most kernels do."""
    on_cpu = {name: x.cpu() for name, x in tensors.items()}
    if tensors["a"].itemsize == 1:
        on_cpu = with_exact_weights(on_cpu)
    expected = qgemm.reference(Spec(**vars(spec) | {"out_dtype": torch.float32}), on_cpu | {"b": b})
    assert_close(run(spec, tensors | {"b": b.to(DEVICE)}, **pins).cpu(), expected, slack)


@pytest.mark.parametrize(
    ("kind", "size", "m", "dtype"),
    [
        ("int4", -1, 3, torch.bfloat16),
        ("uint4", 32, 300, torch.float16),
        ("int8", 64, 16, torch.bfloat16),
        ("uint8", 128, 300, torch.bfloat16),
        ("nf4", 64, 16, torch.bfloat16),
        ("nvfp4", None, 16, torch.bfloat16),
        ("nvfp4", None, 300, torch.float16),
        ("mxfp4", None, 3, torch.float16),
        ("shared", 64, 16, torch.bfloat16),
        ("unequal", 64, 16, torch.float16),
    ],
)
def test_each_format(kind, size, m, dtype):
    check(Spec(), {"a": rand(m, K, dtype=dtype)}, weight(kind, N, K, size=size))


@pytest.mark.other_pins
@pytest.mark.parametrize("kind", ["int4", "nf4", "mxfp4"])
@pytest.mark.parametrize("tile", [(8, 256), (256, 128), (128, 64)], ids=str)
def test_one_stage_and_many(kind, tile):
    """The longer K leaves a stage partly empty, and a row of MX scales to be padded."""
    for k in (32, 1440):
        pins = {"tile": tile, "swap_ab": tile[1] > 64, "split_k": 1}
        check(Spec(), {"a": rand(300, k)}, weight(kind, N, k), **pins)


@pytest.mark.parametrize("kind", ["int4", "mxfp4", "each"])
def test_experts_with_gathered_rows(kind):
    index = torch.randint(-1, 21, (40,), device=DEVICE)
    tensors = {"a": rand(20, K), "a_index": index, "cu_seqlens": offsets([9, 0, 30])}
    check(Spec(varlen="m", gather=True), tensors, weight(kind, 3, N, K))


@pytest.mark.parametrize(
    ("kind", "scale", "dtype"),
    [("int4", "1x128", "e4m3"), ("uint4", "channel", "int8"), ("mxfp4", "1x128", "int8")],
)
def test_activations_of_eight_bits(kind, scale, dtype):
    a, a_scale = qgemm.quantize(rand(150, K), scale, dtype)
    check(Spec(a_scale=scale), {"a": a, "a_scale": a_scale}, weight(kind, N, K), slack=2)


@pytest.mark.own_backend
@pytest.mark.parametrize(
    ("scale", "dtype", "pins"),
    [
        ("1x128", "e4m3", {"tile": (256, 128)}),
        ("channel", "e4m3", {"tile": (176, 64), "cluster": (1, 2)}),
        ("1x128", "int8", {"tile": (192, 128), "split_k": 2}),
        ("channel", "int8", {"tile": (256, 128), "cluster": (2, 1)}),
    ],
    ids=str,
)
def test_tall_tiles_multiply_eight_bits_in_halves(scale, dtype, pins):
    for m in (70, 650):  # the last tile ends in its first half, or in its second
        a, a_scale = qgemm.quantize(rand(m, K), scale, dtype)
        tensors = {"a": a, "a_scale": a_scale}
        check(Spec(a_scale=scale), tensors, weight("int4", N, K), **pins)


@pytest.mark.own_backend
def test_a_tall_tile_of_gathered_fp8_rows_under_a_gate():
    """It spills a few registers."""
    spec = Spec(varlen="m", gather=True, a_scale="1x128", epilogue=qgemm.epilogues.swiglu)
    a, a_scale = qgemm.quantize(rand(200, K), "1x128", "e4m3")
    index = torch.randint(200, (700,), device=DEVICE)
    tensors = {"a": a, "a_scale": a_scale, "a_index": index, "cu_seqlens": offsets([410, 0, 290])}
    check(spec, tensors, weight("int4", 3, 256, K), tile=(256, 128))


@pytest.mark.runtime
@pytest.mark.parametrize("format", ["int4", "uint4", "int8", "nf4", "mxfp4", "nvfp4"])
def test_packing_gives_the_cpus_bits(format):
    w = rand(2, 24, 168)
    here, on_cpu = (PackedWeight.quantize(x, format).dequantize() for x in (w, w.cpu()))
    assert torch.equal(here.cpu(), on_cpu)


@pytest.mark.runtime
def test_a_checkpoint_repacks_on_the_gpu():
    tensors, expected = gptq(3, 16, 128, order="each")
    packed = PackedWeight.from_checkpoint("gptq_v2", {k: x.to(DEVICE) for k, x in tensors.items()})
    assert torch.equal(packed.dequantize().cpu(), expected)


@pytest.mark.runtime
def test_whatever_writes_a_weight_has_finished_when_it_returns():
    w, busy = rand(N, K), rand(4096, 4096)
    layer = qt.PackedLinear(PackedWeight.quantize(w, "int4"))
    stored = layer.state_dict()
    for write in (
        lambda: PackedWeight.quantize(w, "mxfp4"),
        lambda: copy.deepcopy(layer),
        lambda: layer.load_state_dict(stored),
        lambda: layer.cpu().to(DEVICE, non_blocking=True),
    ):
        for _ in range(20):
            qgemm.matmul(Spec(), a=busy, b=busy)
        write()
        assert torch.cuda.current_stream().query()


@pytest.mark.runtime
def test_a_captured_expert_layer_sees_new_tokens_and_loaded_weights():
    def experts():
        up, down = weight("mxfp4", 4, 256, 128), weight("int4", 4, 128, 128)
        return qt.PackedExperts(up, down, down_bias=torch.randn(4, 128))

    layer, other = experts().to(DEVICE), experts()
    x, ids, weights = rand(8, 128), torch.randint(4, (8, 2), device=DEVICE), rand(8, 2)
    layer(x, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x, ids, weights)
    x.normal_(), ids.random_(-1, 5), layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_close(y.cpu(), other(x.cpu(), ids.cpu(), weights.cpu()), slack=3)


@pytest.mark.runtime
def test_fp8_weights_that_are_quantised_once():
    layer = qt.Experts(4, 256, 128, fp8=True, device=DEVICE, dtype=torch.bfloat16)
    inputs = rand(8, 256), torch.randint(4, (8, 2), device=DEVICE), rand(8, 2)
    with torch.no_grad():
        assert torch.equal(layer(*inputs), qt.quantize_once(layer)(*inputs))


@pytest.mark.runtime
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "dtype"),
    [
        (1, 1, 1, torch.int64),
        (8, 4, 32, torch.int64),
        (43, 3, 2, torch.int32),  # one choice for the second warp
        (683, 3, 300, torch.int32),  # a second step in each warp, and several waves of CTAs
        (16384, 8, 128, torch.int64),  # the most that the kernel takes
        (16385, 8, 128, torch.int64),
    ],
)
def test_route(tokens, top_k, experts, dtype):
    ids = torch.randint(-1, experts + 1, (top_k, tokens), device=DEVICE, dtype=dtype).T
    ids[tokens // 2, 0] = torch.iinfo(dtype).min  # as an int64, its low word names an expert
    weights = rand(tokens, top_k, dtype=torch.float32 if dtype == torch.int32 else torch.bfloat16)
    routing, by_row = launch_route(ids, experts, weights)
    expected = qgemm.route(ids.cpu(), experts)
    for found in (routing, qgemm.route(ids, experts)):
        assert all(torch.equal(x.cpu(), y) for x, y in zip(found, expected, strict=True))
    assert torch.equal(by_row.cpu(), weights.cpu().flatten()[expected.order])


@pytest.mark.other_pins
@pytest.mark.parametrize("kind", ["int4", "uint4", "mxfp4"])
@pytest.mark.parametrize("tile", [(8, 64), (16, 128), (40, 256), (168, 64), (256, 128)], ids=str)
def test_each_mainloop_at_the_edges_of_ragged_groups(kind, tile):
    tensors = {"a": rand(330, K), "cu_seqlens": offsets([9, 0, 300])}
    check(Spec(varlen="m"), tensors, weight(kind, 3, N, K), tile=tile, swap_ab=True, max_sms=3)


@pytest.mark.runtime
@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_row_has_the_same_bits_by_each_mainloop(format):
    """The first columns have scales too large for one FMA."""
    w, a = rand(N, K), rand(600, K)
    w[:40] *= 1000
    b, spec = PackedWeight.quantize(w, format), Spec(batch_invariant=True, out_dtype=torch.float32)
    whole = qgemm.matmul(spec, a=a, b=b)
    for m in (1, 16, 70):
        assert torch.equal(qgemm.matmul(spec, a=a[:m], b=b), whole[:m])
