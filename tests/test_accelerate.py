"""An accelerated model beside its stock twin."""

import copy
import importlib
import io
import re
import sys

import pytest
import torch
from harness import DEVICE
from torch import nn
from training import assert_near, launches

import qgemm
import qgemm.torch as qt
from qgemm.torch.transformers import registration

transformers = pytest.importorskip("transformers")
from tiny_models import (  # noqa: E402
    FAMILIES,
    VOCABULARY,
    batch,
    generated,
    gradients,
    logits,
    tiny_model,
    training_step,
    twins,
)

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's")
EXACT = 2e-4


def epilogues_of(run):
    with launches() as calls:
        run()
    return [call.epilogue.name for call in calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_generates_and_reloads(family, tmp_path):
    ours, stock = twins(family)
    pairs = zip(ours.modules(), stock.modules(), strict=True)
    left = {type(x).__name__ for x, y in pairs if type(x) is type(y)}
    assert not any(re.search("Linear|Norm|Attention|Layer|Model|LM|Experts", name) for name in left)
    assert "residual_norm" in epilogues_of(lambda: logits(ours))
    assert_near(training_step(ours), training_step(stock), EXACT)
    assert_near(generated(ours), generated(stock), EXACT)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(stock) and loaded.config.architectures == [type(stock).__name__]
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_near(loaded.state_dict(), stock.state_dict(), 0)


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3"])
def test_a_dense_layer_is_four_products_and_one_norm_starts_them_all(family):
    ours, _ = twins(family, tie_word_embeddings=True)
    layer = ["rotated_heads", "residual_norm", "gated", "residual_norm"]
    with launches() as calls:
        logits(ours)
    assert [call.epilogue.name for call in calls] == [*layer, *layer, "linear"]
    assert ["mean_square" in calls[i].arguments for i in (0, 4)] == [False, True]
    assert all(call.spec.constant_b for call in calls[:-1])
    assert ours.lm_head.weight is ours.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("mode", ["bf16", "fp16", "autocast"])
def test_16_bits_round_no_worse_than_stock(family, mode):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "autocast": torch.float32}[mode]
    ours, stock = twins(family, dtype, **{"num_experts_per_tok": 4} if family == "gpt_oss" else {})
    exact = training_step(copy.deepcopy(stock).float())
    with torch.autocast("cpu", enabled=mode == "autocast"):
        found = [training_step(model) for model in (ours, stock)]
    assert [x.dtype for x in found[0].values()] == [x.dtype for x in found[1].values()]
    errors = [sum((x[name] - exact[name]).norm() for name in exact) for x in found]
    assert errors[0] < 1.25 * errors[1]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_fp8_is_near_and_spares_the_head(family):
    stock = tiny_model(family, torch.bfloat16, num_local_experts=2)
    ours = qt.accelerate(copy.deepcopy(stock), fp8=True)
    with launches() as calls:
        logits(ours)
    calls = [call for call in calls if call.epilogue.name != "top_logits"]
    assert [bool(call.spec.b_scale) for call in calls] == [True] * 8 + [False]
    expected, last = logits(ours), ours.model.layers[1].mlp
    qt.quantize_once(ours)
    weight = last.down_proj.weight if family == "llama" else last.experts.down_proj
    weight.data.neg_()  # which the copies do not follow
    assert_near(logits(ours), expected, 0.1)
    weight.data.neg_()
    assert_near(training_step(ours), training_step(stock), 0.4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"hidden_act": "mish", "head_dim": 8}),
        ("llama", {"hidden_act": "relu2", "attention_dropout": 0.5}),
        ("phi3", {"partial_rotary_factor": 0.5, "hidden_act": "gelu"}),
        ("phi3", {"resid_pdrop": 0.5}),
        ("mixtral", {"hidden_act": "mish"}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    ],
)
def test_unusual_configs(family, changes):
    found = []
    for model in twins(family, **changes):
        torch.manual_seed(1)
        found.append(training_step(model))
    assert_near(*found, EXACT)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_hook_on_any_module_is_obeyed(family):
    def double(module, arguments, result):
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    models = twins(family)
    names = [name for name, _ in models[0].named_modules() if "layers.0" in name]
    for name in [*names, "model.layers.1.input_layernorm", "lm_head"]:
        hooks = [model.get_submodule(name).register_forward_hook(double) for model in models]
        assert_near(*map(logits, models), EXACT)
        torch.testing.assert_close(*(model(**batch()).loss for model in models))
        for hook in hooks:
            hook.remove()


def test_recorded_outputs_and_the_routers_loss():
    asked = {"output_hidden_states": True, "output_attentions": True, "output_router_logits": True}
    models = twins("gpt_oss")
    ours, stock = (model(**batch(), **asked) for model in models)
    assert list(ours) == list(stock)
    for name in ("loss", "aux_loss", "logits", "hidden_states", "attentions", "router_logits"):
        torch.testing.assert_close(ours[name], stock[name], rtol=1e-4, atol=1e-4)
    assert_near(*(training_step(model, **asked) for model in models), EXACT)


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": batch()["input_ids"], "ignore_index": 7},
        {"position_ids": torch.arange(18).view(2, 9) * 2, "use_cache": False},
        {"logits_to_keep": 4, "labels": batch()["labels"][:, -4:]},
    ],
)
def test_the_losss_keywords(keywords):
    assert_near(*(training_step(model, **keywords) for model in twins("mistral")), EXACT)


def test_a_users_loss_function_is_called():
    models = twins("mistral")
    for model in models:
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert_near(*map(training_step, models), EXACT)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_logits_wait_until_they_are_read_and_then_are_stocks(family):
    found = []
    for model in twins(family):
        with launches() as calls:
            loss, scores, *_ = model(**batch(), return_dict=False)
            scores = scores.double()
        assert not any(
            call.epilogue.name == "linear" and call.shapes.n == VOCABULARY for call in calls
        )
        later = model(**batch()).logits
        (loss + scores[:, 2:].square().mean()).backward()
        with torch.no_grad():
            model.lm_head.weight.zero_()
        found.append(gradients(model) | {"later": torch.tensor(later.tolist())[:, 2:]})
    assert_near(*found, EXACT)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    ours, stock = twins("qwen3_moe")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(training_step(ours), training_step(stock), EXACT)


def test_fsdp_whose_root_frees_the_heads_weight(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    ours, stock = twins("qwen3_moe")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for module in (*ours.model.layers, ours):
            fully_shard(module, reshard_after_forward=True)
        result = ours(**batch())
        result.loss.backward()
        found = {name: x.full_tensor() for name, x in gradients(ours).items()}
        found |= {"loss": result.loss, "logits": result.logits[:, 2:]}
    finally:
        torch.distributed.destroy_process_group()
    assert_near(found, training_step(stock) | {"logits": stock(**batch()).logits[:, 2:]}, EXACT)


@pytest.mark.parametrize("family", ["llama", "qwen2", "deepseek_v3"])
def test_a_static_cache(family):
    ours, stock = twins(family)
    assert_near(generated(ours, cache_implementation="static"), generated(stock), EXACT)


def test_a_step_of_decoding_leaves_little_to_torch():
    ours, _ = twins("llama")
    cache, ids = transformers.StaticCache(ours.config, 12), batch()["input_ids"]
    with torch.no_grad():
        ours(ids, None, None, cache)
        with torch.profiler.profile() as profile:
            ours(ids[:, :1], None, None, cache)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::index_copy_"] == 4 and counts["aten::rms_norm"] == 2
    assert all(x.cumulative_length == 10 for x in cache.layers)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mixtral", {}), ("qwen3_moe", {}), ("qwen3_moe", {"norm_topk_prob": False}), ("gpt_oss", {})],
)
def test_a_routers_product_chooses_in_inference(family, changes):
    blocks = [model.model.layers[0].mlp for model in twins(family, torch.bfloat16, **changes)]
    x = torch.randn(6, 64, dtype=torch.bfloat16)
    with torch.no_grad(), launches() as calls:
        ours, stock = ((block.router if family == "gpt_oss" else block.gate)(x) for block in blocks)
    assert [call.epilogue.name for call in calls] == ["top_logits"]
    # Rounded logits can tie, and torch breaks a tie either way.
    chosen = [(z, shares, z.gather(1, ids)) for z, shares, ids in (ours, stock)]
    torch.testing.assert_close(*chosen, rtol=0.02, atol=0.01)
    assert torch.equal(chosen[0][2], ours[0].topk(2).values)


def test_trainer(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{name: x[i] for name, x in batch(4).items()} | {"unused": "text"} for i in range(4)]
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "optim": "sgd"}
    found = []
    for model in twins("qwen2"):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, learning_rate=0.5, use_cpu=True, disable_tqdm=True, **options
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        found.append(
            model.state_dict() | {"loss": torch.tensor(trainer.evaluate(rows)["eval_loss"])}
        )
    assert_near(*found, EXACT)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.sampled(1)
def test_torch_compile(family):
    torch.compiler.reset()
    ours, stock = twins(family, **{"num_hidden_layers": 1} if family == "qwen3_moe" else {})
    run = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_near(training_step(ours, run, use_cache=False), training_step(stock), EXACT)
    if family == "llama":
        assert_near(logits(ours, run), logits(stock), EXACT)


def test_copies_casts_and_pickles_stay_converted():
    ours, _ = twins("qwen2", torch.bfloat16)
    file = io.BytesIO()
    torch.save(ours, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded) is type(ours)
    assert_near(logits(loaded), logits(ours), 0)
    expected = epilogues_of(lambda: logits(ours))
    for other in (copy.deepcopy(ours), qt.accelerate(loaded), copy.deepcopy(ours).float()):
        assert epilogues_of(lambda other=other: logits(other)) == expected
        assert not {x.data_ptr() for x in other.parameters()} & {
            x.data_ptr() for x in ours.parameters()
        }


def test_stacked_weights_behave_as_separate_ones():
    models = twins("mistral")
    storages = [x.untyped_storage() for x in models[0].parameters()]
    assert [x.nbytes() for x in storages] == [x.nbytes for x in models[1].parameters()]
    for model in models:
        first, second = model.model.layers
        first.mlp.up_proj.weight.data.mul_(2)
        first.self_attn.k_proj.weight.data = first.self_attn.v_proj.weight.data + 1e-2
        second.self_attn.v_proj.requires_grad_(False)
    assert_near(*map(training_step, models), EXACT)
    loss = models[0](**batch()).loss
    with torch.no_grad():
        models[0].model.layers[1].mlp.up_proj.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_it_does_not_recognise_it_leaves_alone(monkeypatch):
    model = tiny_model("llama")
    first, second = model.model.layers
    first.mlp.__class__ = type("LlamaMLP", (type(first.mlp),), {"forward": lambda _, x: x.sin()})
    second.mlp.forward = torch.cos
    monkeypatch.setattr(type(first.input_layernorm), "forward", lambda _, x: x.tanh())
    monkeypatch.setattr("qgemm.torch.transformers.attention.Attention.vocabulary", "q_proj")
    expected = logits(model)
    assert_near(logits(qt.accelerate(model)), expected, EXACT)
    assert type(first.mlp.up_proj) is type(first.self_attn.q_proj) is nn.Linear
    other = nn.Sequential(nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="recognises nothing in Sequential"):
        assert qt.accelerate(other) is other and type(other[0]) is nn.Linear


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "llama"}, "model is a str"),
        ({"fp8": "no"}, "fp8 is 'no'"),
        ({"weights": "int3"}, "int3"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = tiny_model("llama")
    with pytest.raises(qgemm.SpecError, match=message):
        qt.accelerate(**{"model": model} | arguments)
    assert type(model) is transformers.LlamaForCausalLM


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_implementation(family):
    stock = tiny_model(family)
    ours = tiny_model(family, experts="qgemm")
    ours.load_state_dict(stock.state_dict())
    assert len(epilogues_of(lambda: logits(ours))) == 4
    assert_near(training_step(ours), training_step(stock), EXACT)


@pytest.mark.parametrize("has_gate", [False, True])
def test_experts_with_their_own_gate_and_a_dropped_id(has_gate):
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(is_transposed=True, has_bias=True, has_gate=has_gate)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up_name, self.act_fn = "gate_up_proj" if has_gate else "up_proj", nn.Softsign()
            for name, k, n in ((self.up_name, 8, 12 if has_gate else 6), ("down_proj", 6, 8)):
                setattr(self, name, nn.Parameter(torch.randn(3, k, n)))
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(3, n)))

        def _apply_gate(self, z):
            return z[..., 1::2].cos() * z[..., ::2]

        def forward(self, x, ids, weights):
            up, bias = getattr(self, self.up_name), getattr(self, f"{self.up_name}_bias")
            hidden = (self._apply_gate if has_gate else self.act_fn)(x @ up + bias[:, None])
            shares = (nn.functional.one_hot(ids, 4)[..., :3] * weights[..., None]).sum(1)
            return (
                (hidden @ self.down_proj + self.down_proj_bias[:, None]) * shares.T[..., None]
            ).sum(0)

    layer, found = Experts(transformers.PreTrainedConfig()), []
    x, weights = torch.randn(5, 8, requires_grad=True), torch.rand(5, 2, requires_grad=True)
    for layer.config._experts_implementation in ("qgemm", "eager"):
        y = layer(x, torch.arange(10).view(5, 2) % 4, weights)
        slopes = torch.autograd.grad(y.square().sum(), [x, weights, *layer.parameters()])
        found.append(dict(enumerate([y, *slopes])))
    assert_near(*found, EXACT)


def test_the_hook_is_known_though_transformers_is_imported_later(tmp_path, monkeypatch):
    (tmp_path / "late_moe.py").write_text(
        "from unittest.mock import Mock\nALL_EXPERTS_FUNCTIONS = Mock()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(registration, "_MOE", "late_moe")
    registration.register_experts()
    assert "late_moe" not in sys.modules
    register = importlib.import_module("late_moe").ALL_EXPERTS_FUNCTIONS.register
    register.assert_called_with("qgemm", registration.experts_forward)
