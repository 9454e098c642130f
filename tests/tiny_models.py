"""A tiny model of each of transformers' families, and its accelerated twin."""

import copy

import torch
import transformers
from harness import DEVICE

import qgemm.torch as qt

VOCABULARY = 96
_COMMON = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.1,
}  # fmt: skip
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, **_WINDOWS},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, **_WINDOWS},
    "gemma3_text": _WINDOWS,
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "mlp_only_layers": [1], "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1,
        "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 32,
        "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16, "num_key_value_heads": 4,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWS},
}  # fmt: skip


def tiny_model(family, dtype=torch.float32, experts="eager", **changes):
    """Its gains and biases are random, since ones and zeros would hide their misuse."""
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    attention = "eager" if family in ("gemma2", "gpt_oss") else "sdpa"
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation=experts
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or name.endswith("bias"):
                parameter += 0.2 * torch.randn_like(parameter)
    return model.to(DEVICE, dtype).train()


def twins(family, dtype=torch.float32, **changes):
    stock = tiny_model(family, dtype, **changes)
    return qt.accelerate(copy.deepcopy(stock)), stock


def batch(rows=2, length=9):
    """The first row is padded on the left."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(2, VOCABULARY, (rows, length), generator=generator).to(DEVICE)
    mask, labels = torch.ones_like(ids), ids.clone()
    mask[0, :2], labels[0, :3] = 0, -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def training_step(model, run=None, **keywords):
    """The loss, and every gradient."""
    model.zero_grad()
    loss = (model if run is None else run)(**batch() | keywords).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


@torch.no_grad()
def logits(model, run=None):
    inputs = batch()
    del inputs["labels"]
    return {
        "logits": (model if run is None else run)(**inputs).logits[inputs["attention_mask"].bool()]
    }


def generated(model, **keywords):
    """The scores of a few greedy steps."""
    inputs = batch()
    del inputs["labels"]
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.eval().generate(**inputs, max_new_tokens=3, **options, **keywords)
    return {"logits": torch.stack(result.logits)}
