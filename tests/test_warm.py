"""`warm`, and the rehearsals that find a layer's kernels before its calls need them."""

import os
import pickle
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from harness import meta

import qgemm
import qgemm.torch as qt
from qgemm import api, epilogues
from qgemm.bench.decoder import Decoder
from qgemm.frontend.call import check_call
from qgemm.lowering.problem import build_problem
from qgemm.planner.pins import Pins
from qgemm.planner.plan import make_plan
from qgemm.planner.portfolio import MAX_KERNELS, portfolio_for
from qgemm.planner.target import TARGETS
from qgemm.runtime import ahead, cache, rehearsal, tuned
from qgemm.runtime.compiler import PassRecipe
from qgemm.runtime.problems import choose_problem
from qgemm.serialization.tuning import Winner
from qgemm.torch import loss, loss_sweep, siblings
from qgemm.values import BoundedCache, ceil_div

H100, Spec = TARGETS["h100"], qgemm.Spec
N, K, FP8 = 1536, 2048, torch.float8_e4m3fn


def ints(*shape):
    return meta(*shape, dtype=torch.int32)


def dense(t):
    return {"a": meta(t, K), "b": meta(N, K).mT}


def experts(t):
    return {"b": meta(8, N, K).mT, "cu_seqlens": ints(9)} | {"a": meta(t, K)}


def blocks(t):
    a = {"a": meta(t, K, dtype=FP8), "a_scale": meta(K // 128, t, dtype=torch.float32).mT}
    b_scale = meta(K // 128, N // 128, dtype=torch.float32)
    return a | {"b": meta(N, K, dtype=FP8).mT, "b_scale": b_scale}


def masked(t):
    return {"a": meta(8, 512, K), "b": meta(8, N, K).mT, "counts": ints(8), "expected_rows": t}


def rotary(t):
    return dense(t) | {"cos": meta(t, 64), "sin": meta(t, 64), "head_dim": 128}


PRODUCTS = {
    "column-major a": (Spec(), lambda t: dense(t) | {"a": meta(K, t).mT}),
    "fp32 with a row-major b": (
        Spec(),
        lambda t: {"a": meta(t, K).float(), "b": meta(K, N).float()},
    ),
    "column-major out": (Spec(out_layout="col"), lambda t: dense(t) | {"c": meta(t, N)}),
    "given out": (Spec(), lambda t: dense(t) | {"out": meta(t, N, dtype=torch.float32)}),
    "batched": (Spec(), lambda t: {"a": meta(4, t, K), "b": meta(4, N, K).mT}),
    "gathered": (
        Spec(varlen="m", gather=True),
        lambda t: experts(ceil_div(t, 2)) | {"a_index": ints(t)},
    ),
    "ragged k": (
        Spec(varlen="k"),
        lambda t: {"a": meta(t, N).mT, "b": meta(t, K), "offs": ints(8)},
    ),
    "masked": (Spec(varlen="masked"), masked),
    "fp8 blocks": (Spec(a_scale="1x128", b_scale="128x128"), blocks),
    "rotary": (Spec(epilogue=epilogues.rotary), rotary),
    "symmetric": (Spec(symmetric=True), lambda t: {"a": meta(t, K), "b": meta(t, K).mT}),
}


@pytest.fixture
def warmed(monkeypatch):
    """`warm`, giving the kernels that it would compile."""

    def warm(*arguments, target="h100"):
        recipes = []
        monkeypatch.setattr(api, "compile_now", recipes.extend)
        qgemm.warm(*arguments, target=target)
        return set(recipes)

    return warm


def picked(spec, make, counts):
    return {qgemm.plan(spec, make(count)).config for count in counts}


@pytest.mark.sampled(0)
def test_every_count_takes_a_warmed_kernel_and_they_are_few(warmed):
    kernels, problem = warmed(Spec(), dense(7)), qgemm.plan(Spec(), dense(7)).problem
    every = (make_plan(replace(problem, m=count), H100, Pins()) for count in range(1, 16385))
    assert kernels == {plan.config for plan in every}
    assert len(kernels) <= MAX_KERNELS


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.sampled(5)
def test_it_finds_exactly_what_calls_pick(warmed, name):
    spec, make = PRODUCTS[name]
    draw = random.Random(name)
    counts = [1, 2, 8, 128, 129, 4096, *(int(2 ** draw.uniform(0, 14)) for _ in range(30))]
    assert warmed(spec, make(24), counts) == picked(spec, make, counts)
    assert len(warmed(spec, make(24))) <= MAX_KERNELS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_with_a_weight_gradients_layouts_tokens_may_lie_along_k_or_m(warmed, dtype):
    def operands(m=N, k=K):
        return {"a": meta(k, m, dtype=dtype).mT, "b": meta(k, 1024, dtype=dtype)}

    counts = [1, 2, 40, 333, 4096, 9000]
    found = warmed(Spec(), operands(), counts)
    passes = {recipe for recipe in found if isinstance(recipe, PassRecipe)}
    along_k = picked(Spec(), lambda t: operands(k=t), counts)
    assert found - passes == along_k | picked(Spec(), operands, counts)
    assert {recipe.name for recipe in passes} == ({"transpose"} if dtype.itemsize == 4 else set())


def test_the_example_may_be_a_vector_or_a_batch_and_the_target_any(warmed):
    kernels = picked(Spec(), dense, [3, 900])
    for a in (meta(K), meta(1, K), meta(0, K), meta(4, 5, K)):
        assert warmed(Spec(), dense(1) | {"a": a}, [0, 3, 900]) == kernels
    (kernel,) = warmed(Spec(), dense(1), 900, target="b200")
    assert kernel == qgemm.plan(Spec(), dense(900), "b200").config


def test_a_tuned_count_takes_its_winner(warmed, monkeypatch, tmp_path):
    monkeypatch.setenv("QGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    product = tuned.product_of(qgemm.plan(Spec(), dense(300)).problem, H100)
    tuned.remember(product, Winner(Pins.parse({"tile": (128, 64), "stages": 2}), 1.0))
    kernels = warmed(Spec(), dense(1), [300, 5000])
    assert kernels == picked(Spec(), dense, [300, 5000])
    assert 2 in {kernel.stages for kernel in kernels}


@pytest.mark.parametrize("tokens", [[-1], [1.5], "12", None, [True], [2**31], range(2**40)])
def test_bad_tokens(tokens):
    with pytest.raises(qgemm.SpecError, match=r"tokens .* whole numbers"):
        qgemm.warm(Spec(), dense(1), tokens)


def test_it_fills_the_cache():
    qgemm.warm(Spec(), dense(1), [5], target="h100")
    assert cache.holds(qgemm.plan(Spec(), dense(5)).config)


@pytest.fixture
def asked(monkeypatch):
    """Meta tensors count as an H100's. It has each kernel sent to the background, by priority."""
    found = {}
    monkeypatch.setenv("QGEMM_COMPILE_JOBS", "1")
    monkeypatch.setattr(ahead, "gpu_under", lambda tensor: H100)
    monkeypatch.setattr(ahead, "compile_later", lambda x, priority=0: found.setdefault(x, priority))
    monkeypatch.setattr(ahead, "needs_server", lambda: False)
    for name in ("_counts", "_varying", "_rehearsed"):
        monkeypatch.setattr(ahead, name, BoundedCache())
    return found


@pytest.fixture
def guessing(monkeypatch):
    """As if the first product had missed the cache, in a process with no other layers."""
    monkeypatch.setattr(siblings, "is_compiling", lambda: True)
    monkeypatch.setattr(siblings, "_unguessed", {})


def launched(run):
    """The kernels of a run on meta tensors, in order."""
    recipes = []

    def on_product(call, plan):
        problem, placed = choose_problem(call, H100, Pins())
        recipes.append(tuned.choose_plan(problem, H100, Pins()).config)
        recipes.extend(rehearsal.copying_kernels(call, placed, H100))

    with rehearsal.Rehearsal(H100, on_product, recipes.append).running(), torch.enable_grad():
        run()
    return list(dict.fromkeys(recipes))


def backward(y):
    y.backward(torch.empty_like(y))


def test_a_gradient_brings_its_kernels(warmed):
    def train():
        for count in (16, 3000):
            tensors = {name: x.requires_grad_() for name, x in dense(count).items()}
            backward(qgemm.matmul(Spec(), tensors))

    tensors = {name: x.requires_grad_() for name, x in dense(64).items()}
    assert warmed(Spec(), tensors, [16, 3000]) == set(launched(train))
    with torch.no_grad():
        assert warmed(Spec(), tensors, [16, 3000]) == picked(Spec(), dense, [16, 3000])


def test_only_a_second_token_count_brings_the_portfolio_nearest_first(asked):
    def call(count):
        problem = build_problem(check_call(Spec(), dense(count)), "sm90")[0]
        ahead.note_token_count(problem, H100)
        return problem

    call(4096), call(4096)
    assert not asked
    assert asked.keys() == set(portfolio_for(call(8), H100, Pins()).configs)
    near, far = (qgemm.plan(Spec(), dense(count)).config for count in (16, 8192))
    assert asked[near] < asked[far]


def test_a_decoders_kernels_are_known_in_its_forward_pass(asked):
    sizes = {"hidden": 512, "inner": 1024, "heads": 4, "kv_heads": 2}
    model, tokens = Decoder(1, 4000, 1150, "meta", **sizes), ints(2300)
    losses = []
    forward = launched(lambda: losses.append(model.fused(tokens, tokens)))
    known = set(asked)
    assert known == {*forward, *launched(losses[0].backward)} > set(forward)


def test_a_first_layer_that_misses_the_cache_guesses_the_others(asked, guessing):
    like = {"device": "meta", "dtype": torch.bfloat16}
    layers = [
        qt.Linear(320, 896, **like),
        qt.GatedMLP(896, 384, **like),
        qt.Linear(896, 64, **like),
    ]
    x = layers[0](meta(3, 200, 320))
    known = set(asked)
    assert set(launched(lambda: backward(layers[2](layers[1](x))))) <= known


def test_a_fused_residual_is_guessed_and_forward_passes_come_first(asked, guessing):
    like = {"bias": False, "device": "meta", "dtype": torch.bfloat16}
    up, down, x = qt.Linear(384, 832, **like), qt.Linear(832, 384, **like), meta(700, 384)

    def block():
        return qgemm.matmul(Spec(), a=up(x), b=down.weight.mT, c=x)

    up(x)
    priorities, forward = dict(asked), launched(block)
    backward_only = set(launched(lambda: backward(block()))) - set(forward)
    assert backward_only
    assert max(priorities[x] for x in forward) < min(priorities[x] for x in backward_only)


def embedded(rows, width, trains=True, dtype=torch.bfloat16):
    table = meta(rows, width, dtype=dtype).requires_grad_(trains)
    return torch.nn.functional.embedding(meta(3, 1500, dtype=torch.int64), table)


def first_layer(x, features):
    """After a norm in plain torch, as Hugging Face's models have."""
    wide = x.float()
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)
    gain = x.new_empty(x.shape[-1]).requires_grad_()
    return qt.Linear(x.shape[-1], features, False, "meta", x.dtype)(gain * normed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_an_embedding_brings_the_loss_head_last_of_all(asked, guessing, monkeypatch, dtype):
    monkeypatch.setattr(loss, "_sweep", loss_sweep.sweep)  # on meta, its operator launches nothing
    classes, width = 50257, 768
    x = embedded(classes, width, dtype=dtype) + embedded(1024, width, dtype=dtype)
    first_layer(x, 1088)
    priorities = dict(asked)

    def head():
        hidden, weight = (meta(n, width, dtype=dtype).requires_grad_() for n in (4500, classes))
        qt.linear_cross_entropy(hidden, weight, meta(4500, dtype=torch.int64)).backward()

    kernels = set(launched(head)) - set(launched(lambda: backward(first_layer(x, 1088))))
    assert len(kernels) > 5
    assert {priorities.get(kernel) for kernel in kernels} == {ahead.GUESSED + ahead.BACKWARD}


@pytest.mark.parametrize(
    ("table", "features"),
    [((50257, 640, False), 1152), ((197, 640), 1216), ((50257, 640, True, torch.float16), 1280)],
    ids=["frozen", "of positions", "fp16"],
)
def test_other_embeddings_bring_no_loss_head(asked, guessing, table, features):
    x = embedded(*table)
    own = launched(lambda: backward(first_layer(x, features)))
    assert {x.desc.program for x in asked} == {x.desc.program for x in own}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_an_mlp_asks_for_all_its_kernels_at_once(asked, training, fp8):
    mlp = qt.GatedMLP(640, 1280, fp8=fp8, device="meta", dtype=torch.bfloat16)
    mlp.requires_grad_(training)
    kernels = launched(lambda: (backward if training else id)(mlp(meta(256, 640))))
    assert asked.keys() == set(kernels)


def test_another_process_finds_a_pickled_config_among_its_own():
    """Compile servers get configs by pickle, and hash strings with another seed."""
    config = qgemm.plan(Spec(), dense(16), tile=(64, 64)).config
    script = """
import dataclasses, pickle, sys
desc = pickle.load(sys.stdin.buffer).desc
assert desc in {dataclasses.replace(desc)}
"""
    other_seed = os.environ | {"PYTHONHASHSEED": "12345"}
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, input=pickle.dumps(config), env=other_seed).returncode == 0
