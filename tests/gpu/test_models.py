"""Whole models through `accelerate` and through the compile backend, beside stock torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from decoding_attention import CASES, assert_attends_as_torch
from harness import DEVICE, rand
from training import assert_near, gradients, leaves

import qgemm.torch as qt
from qgemm import Spec
from qgemm.testing.graph_fuzz import judge_program

pytest.importorskip("transformers")
import transformers
from tiny_models import FAMILIES, VOCABULARY, batch, logits, tiny_model, training_step, twins

pytestmark = [pytest.mark.gpu, pytest.mark.runtime, pytest.mark.own_backend]
BF16 = torch.bfloat16
ALL_EXPERTS = {"num_experts_per_tok": 4}  # so that rounding changes no choice


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_rounds_no_worse_than_stock(family):
    ours, stock = twins(family, BF16, **ALL_EXPERTS)
    models = ours, stock, copy.deepcopy(stock).float()
    for results in (training_step, logits):
        *found, exact = map(results, models)
        errors = [sum((x[name] - exact[name]).norm() for name in exact) for x in found]
        assert errors[0] < 1.5 * errors[1]


def test_a_training_step_without_a_mask_never_waits_for_the_gpu():
    (ours, stock), ids = twins("qwen3", BF16), batch()["input_ids"]
    ours(ids, labels=ids, use_cache=False).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        (loss := ours(ids, labels=ids, use_cache=False).loss).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert abs(loss - stock(ids, labels=ids, use_cache=False).loss) < 0.03


def test_packed_weights_give_what_their_checkpoint_does(tmp_path):
    stock = tiny_model("qwen3_moe", BF16, **ALL_EXPERTS)
    ours = qt.accelerate(copy.deepcopy(stock), weights="int4")
    ours.save_pretrained(tmp_path)
    assert_near(logits(ours), logits(type(stock).from_pretrained(tmp_path).to(DEVICE)), 0.03)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_decoding_fills_a_static_cache_as_stock_does(family):
    models, ids, found = twins(family, BF16, **ALL_EXPERTS), batch(3)["input_ids"], []
    for model in models:
        cache = transformers.StaticCache(model.config, 12)
        with torch.no_grad():
            for tokens in ids.split([6, 1, 1, 1], 1):
                last = model.eval()(tokens, past_key_values=cache).logits
        layer = cache.layers[-1]
        assert layer.cumulative_length == 9
        found.append({"logits": last, "keys": layer.keys, "values": layer.values})
    assert_near(*found, 0.03)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_attention_from_one_token(case):
    assert_attends_as_torch(*case)


def loss_curve(model):
    """The mean loss of each 20 steps, on sequences that count by a random stride."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    generator = torch.Generator().manual_seed(0)
    for _ in range(200):
        start = torch.randint(VOCABULARY, (16, 1), generator=generator)
        stride = torch.randint(1, 5, (16, 1), generator=generator)
        ids = ((start + stride * torch.arange(32)) % VOCABULARY).to(DEVICE)
        with torch.autocast(DEVICE, BF16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, 20).mean(1)


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 0.03), (True, 0.08)])
def test_a_loss_curve_follows_stocks(fp8, tolerance):
    stock = tiny_model("llama", hidden_size=128, head_dim=32, initializer_range=0.02)
    ours, expected = map(loss_curve, (qt.accelerate(copy.deepcopy(stock), fp8=fp8), stock))
    assert expected[-1] < expected[0] / 2
    torch.testing.assert_close(ours, expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_through_the_backend(seed):
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    try:
        assert judge_program(seed, DEVICE, generates_code=seed % 4 == 0).fault is None
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_backend_compiles_a_stock_model(mode):
    torch.compiler.reset()
    model = tiny_model("qwen3", BF16)
    run, expected = torch.compile(model, backend="qgemm", mode=mode), logits(model)
    for _ in range(3):  # a CUDA graph is warmed, captured and then replayed
        assert_near(logits(model, run), expected, 0.03)
    assert_near(training_step(model, run, use_cache=False), training_step(model), 0.1)


def test_lora_in_both_passes():
    tensors = {"x": rand(200, 136), "down": rand(16, 136, scale=0.1), "up": rand(264, 16)}
    weight = rand(264, 136, scale=0.1)

    def ours(t):
        return qt.lora(Spec(), {"a": t["x"], "b": weight.mT}, t["down"], t["up"], 0.5)

    def plain(t):
        return F.linear(t["x"], weight.double() + 0.5 * t["up"] @ t["down"])

    found = [
        gradients(function, given) | {"y": function(given)}
        for function, given in (
            (ours, leaves(tensors)),
            (plain, leaves(tensors, None, torch.float64)),
        )
    ]
    assert_near(*found, 1e-2)
