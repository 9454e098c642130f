"""Attention for one token, as two products: alone, in `accelerate`, and through the backend."""

import pytest
import torch
import torch.nn.functional as F
from decoding_attention import CASES, assert_attends_as_torch, heads
from harness import DEVICE, rand
from training import assert_near, launches

from qgemm.torch.attending import attend
from qgemm.torch.backend.inductor import Backend

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_gives_torchs_attention(case):
    assert_attends_as_torch(*case)


def test_an_empty_batch_gives_an_empty_result():
    assert attend(*heads(0, 13), 0.2).shape == (0, 8, 1, 32)


def repeated(x, times=4):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def tiled(x):
    return x[:, None].expand(-1, 4, -1, -1, -1).flatten(1, 2)


def epilogues_run(function, *inputs, dynamic=False):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=Backend(generates_code=False), dynamic=dynamic)
    assert_near({"y": compiled(*inputs)}, {"y": function(*inputs).double()}, 1e-2)
    with launches() as calls, torch.profiler.profile() as profile:
        compiled(*inputs)
    assert any("scaled_dot_product" in event.name for event in profile.events()) == (not calls)
    return [(call.epilogue.name, call.arguments["b"].shape[1]) for call in calls]


@pytest.mark.parametrize(("copy", "kv_heads"), [(repeated, 2), (tiled, 8)])
def test_the_backend_reads_keys_from_before_they_are_repeated(copy, kv_heads):
    def step(q, k, seen):
        return F.scaled_dot_product_attention(q, copy(k), copy(-k), seen) * 2

    q, k, _, seen = heads(2, 40)
    assert epilogues_run(step, q, k, seen) == [
        ("attention_weights", kv_heads),
        ("linear", kv_heads),
    ]


@pytest.mark.parametrize("case", ["growing", "trained", "causal", "two queries", "mask by head"])
def test_the_backend_leaves_other_attention_alone(case):
    q, k, _, seen = heads(2, 40, 8)
    q = q.repeat(1, 1, 1 + (case == "two queries"), 1).requires_grad_(case == "trained")
    mask = {"causal": None, "mask by head": rand(2, 8, 1, 40)}.get(case, seen)

    def step(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, mask, is_causal=mask is None)

    assert not epilogues_run(step, q, k, mask, dynamic=case == "growing")


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("compiles", [False, True])
def test_accelerate_takes_it_for_a_static_cache_alone(family, compiles):
    transformers = pytest.importorskip("transformers")
    from tiny_models import batch, twins

    (ours, stock), ids = twins(family, torch.bfloat16), batch()["input_ids"]
    torch.compiler.reset()

    @torch.no_grad()
    def step(model, cache, compiles=False):
        model.eval()(ids[:, :3], past_key_values=cache)
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model
        with launches() as calls:
            logits = run(ids[:, 3:4], past_key_values=cache).logits
        return {"logits": logits}, sum(x.epilogue.name == "attention_weights" for x in calls)

    found, count = step(ours, transformers.StaticCache(ours.config, 12), compiles)
    assert count == 2
    assert_near(found, step(stock, transformers.StaticCache(ours.config, 12))[0], 0.04)
    assert step(ours, transformers.DynamicCache(config=ours.config))[1] == 0
