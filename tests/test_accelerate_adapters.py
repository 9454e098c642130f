"""PEFT's adapters and packed weights, in an accelerated model."""

import copy
import io

import pytest
import torch
from harness import DEVICE
from training import assert_near, launches

import qgemm
import qgemm.torch as qt

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
from tiny_models import generated, logits, tiny_model, training_step, twins  # noqa: E402

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's")
EXACT, ROUNDED = 2e-4, 2e-2  # a packed weight's values are rounded to 16 bits
EVERY_LAYER = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def lora(targets=EVERY_LAYER, **options):
    return peft.LoraConfig(r=8, lora_alpha=24, target_modules=targets, **options)


def adapted(model, config, name="default"):
    """Its adapters are random, and depend on their names alone."""
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config)
    torch.manual_seed(2)
    for key, parameter in sorted(model.named_parameters()):
        if f".{name}" in key:
            parameter.data += 0.05 * torch.randn_like(parameter) - parameter * ("lora_A" in key)
    return model


def second_products(model):
    with launches() as calls:
        logits(model)
    return sum("a2" in call.arguments for call in calls)


def rounded(model, format):
    """A stock model with the values of the packed weights."""
    for name, parameter in model.named_parameters():
        if name.endswith(("proj.weight", "proj", "mqa.weight")):
            turned = parameter.dim() == 3 and model.config.model_type == "gpt_oss"
            values = parameter.data.mT if turned else parameter.data
            values.copy_(qgemm.PackedWeight.quantize(values, format).dequantize())
    return model


@pytest.mark.parametrize("first", ["peft", "accelerate"])
@pytest.mark.parametrize(
    ("config", "fused"),
    [
        (lora(), 8),
        (lora(["q_proj", "v_proj"], alpha_pattern={"v_proj": 4}, lora_dropout=0.3), 2),
        (lora(["up_proj", "lm_head"], modules_to_save=["post_attention_layernorm"]), 2),
        (lora(["k_proj", "down_proj"], use_dora=True), 0),
        (lora(["o_proj"], lora_bias=True), 0),
        (
            peft.IA3Config(
                target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]
            ),
            0,
        ),
    ],
    ids=["all", "dropout", "head", "dora", "bias", "ia3"],
)
def test_adapters_before_or_after(config, fused, first):
    stock = tiny_model("llama", tie_word_embeddings=False)
    ours = copy.deepcopy(stock)
    ours = adapted(qt.accelerate(ours) if first == "accelerate" else ours, copy.deepcopy(config))
    ours = qt.accelerate(ours) if first == "peft" else ours
    found = []
    for model in (ours, adapted(stock, copy.deepcopy(config))):
        torch.manual_seed(1)
        found.append(training_step(model))
    assert_near(*found, EXACT)
    assert second_products(ours) == fused


def test_adapters_are_combined_disabled_and_merged():
    models = [adapted(adapted(x, lora()), lora(["v_proj"]), "other") for x in twins("qwen3")]
    for model in models:
        model.base_model.set_adapter(["default", "other"])
    assert_near(*map(logits, models), EXACT)
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_near(*map(logits, models), EXACT)
    expected = logits(models[1])
    models[0].merge_adapter()
    assert_near(logits(models[0]), expected, EXACT)
    assert_near(logits(models[0].merge_and_unload()), expected, EXACT)


def test_adapters_on_experts():
    config = lora([], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    models = [adapted(model, copy.deepcopy(config)) for model in twins("mixtral")]
    assert_near(*map(training_step, models), EXACT)


def test_adapters_compile():
    torch.compiler.reset()
    models = twins("mistral", torch.bfloat16, num_hidden_layers=1)
    ours, stock = (adapted(model, lora(["q_proj", "down_proj"])) for model in models)
    run = torch.compile(ours, fullgraph=True, backend="eager")
    assert_near(training_step(ours, run, use_cache=False), training_step(stock), 0.05)


@pytest.mark.parametrize(
    ("family", "format"),
    [("qwen2", "int4"), ("phi3", "nf4"), ("deepseek_v3", "int8"), ("gpt_oss", "uint4")],
)
def test_packed_weights_generate_and_reload(family, format, tmp_path):
    stock = tiny_model(family)
    ours = qt.accelerate(copy.deepcopy(stock), weights=format)
    assert not any(
        x.dim() > 1 and name.endswith(("proj", "proj.weight"))
        for name, x in ours.named_parameters()
    )
    assert_near(generated(ours), generated(rounded(stock, format)), ROUNDED)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_near(loaded.state_dict(), stock.state_dict(), 0)
    other = qt.accelerate(tiny_model(family), weights=format).eval()
    other.load_state_dict(ours.state_dict())
    file = io.BytesIO()
    torch.save(other, file)
    assert_near(
        logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), logits(ours), 1e-5
    )


@pytest.mark.parametrize(("format", "products"), [("int4", 4), ("mxfp4", 4), ("nvfp4", 7)])
def test_packed_layers_of_one_input_are_one_product(format, products):
    stock = tiny_model("llama", torch.bfloat16)
    ours = copy.deepcopy(qt.accelerate(copy.deepcopy(stock), weights=format))
    with launches() as calls:
        found = logits(ours)
    assert len(calls) == 2 * products + 1
    assert_near(found, logits(rounded(stock, format)), 0.03)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert all(x.nbytes == x.untyped_storage().nbytes() for x in ours.state_dict().values())


@pytest.mark.parametrize("first", ["peft", "accelerate"])
def test_qlora(first, tmp_path):
    stock = tiny_model("mistral")
    ours = copy.deepcopy(stock)
    if first == "peft":
        ours = qt.accelerate(adapted(ours, lora("all-linear")), weights="nf4")
    else:
        ours = adapted(qt.accelerate(ours, weights="nf4"), lora("all-linear"))
    stock = rounded(stock, "nf4")
    base = copy.deepcopy(stock)
    assert_near(training_step(ours), training_step(adapted(stock, lora())), ROUNDED)
    assert second_products(ours) == 8
    ours.save_pretrained(tmp_path)
    assert_near(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(ours), ROUNDED)
    with pytest.raises(AttributeError, match="cannot be changed in place"):
        ours.merge_and_unload()


def test_what_cannot_be_packed_says_so():
    model = tiny_model("mixtral", hidden_act="mish", num_hidden_layers=1)
    with pytest.raises(qgemm.SpecError, match="fp8=True cannot be combined with weights='int4'"):
        qt.accelerate(model, weights="int4", fp8=True)
    with pytest.warns(UserWarning, match=r"did not pack model\.layers\.0\.mlp\.experts"):
        qt.accelerate(model, weights="int4")
    assert type(model.model.layers[0].self_attn.o_proj) is qt.PackedLinear
