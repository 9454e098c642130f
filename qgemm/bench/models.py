"""The cases of `qgemm bench models`: Hugging Face models, beside their compiled stock selves."""

import copy
import json
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import qgemm.torch as qt
from qgemm.bench.cases import WORKLOADS
from qgemm.bench.timing import wall_seconds
from qgemm.torch.backend.inductor import Backend
from qgemm.torch.transformers.packing import unpacked_state

STEPS = ("train", "decode_1", "decode_16", "first_step")
CASES = [f"{model}.{step}" for model in WORKLOADS["models"] for step in STEPS]
STEPS_IN_A_GRAPH = 8

_CONFIG_KEYS = {
    "layers": "num_hidden_layers", "hidden": "hidden_size", "inner": "intermediate_size",
    "heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "vocabulary": "vocab_size",
    "experts": "num_experts", "top_k": "num_experts_per_tok",
}  # fmt: skip
_TINY = {
    "layers": 1, "hidden": 64, "inner": 64, "heads": 4, "kv_heads": 2, "vocabulary": 96,
    "experts": 2, "top_k": 2,
}  # fmt: skip


class Way(NamedTuple):
    """A contender. Without `accelerate` or qgemm's backend, it is a peer."""

    accelerate: dict[str, Any] | None = None  # the keywords
    compile: dict[str, Any] | None = None
    experts: str = "grouped_mm"  # transformers' implementation
    target: float | None = None  # for its speed over the best peer's
    by_layer: bool = False  # each layer is compiled alone, so that transformers needs no mask

    @property
    def is_peer(self) -> bool:
        return self.accelerate is None and "backend" not in (self.compile or {})


def ways_for(name: str, step: str, tune: bool) -> dict[str, Way]:
    has_experts, decodes = "experts" in WORKLOADS["models"][name], step.startswith("decode")
    dense = 1.12 if decodes else 1.05
    ways = {
        "accelerate": Way({}, target=(1.4 if decodes else 1.25) if has_experts else dense),
        "backend": Way(compile={"backend": "qgemm"}, target=None if has_experts else dense),
        "torch.compile": Way(compile={}),
    }
    if step == "first_step":
        return {
            label: way._replace(target=None if way.is_peer else 1) for label, way in ways.items()
        }
    if name == "llama_8b" and decodes:
        ways["accelerate, int4"] = Way({"weights": "int4"}, target=2.2)
    elif name == "llama_8b":
        ways["accelerate, fp8"] = Way({"fp8": True}, target=1.3)
    if has_experts and decodes:
        ways["torch.compile, batched_mm"] = Way(compile={}, experts="batched_mm")
    if tune:
        tuned = {"mode": "max-autotune-no-cudagraphs"}
        peers = [(label, way) for label, way in ways.items() if way.is_peer]
        ways |= {f"{label}, autotuned": way._replace(compile=tuned) for label, way in peers}
        ways["accelerate, compiled"] = Way({}, compile={})
    if tune and not decodes:
        ways["torch.compile, by layer"] = Way(by_layer=True)
    return ways


def stock_model(name: str, tiny: bool) -> Any:
    transformers, sizes = import_module("transformers"), dict(WORKLOADS["models"][name])
    family = sizes.pop("type")
    fields = {_CONFIG_KEYS[key]: _TINY[key] if tiny else size for key, size in sizes.items()}
    if "experts" in sizes:
        fields["moe_intermediate_size"] = fields["intermediate_size"]
    torch.manual_seed(0)
    with torch.device("cpu" if tiny else "cuda"):
        config = transformers.AutoConfig.for_model(family, **fields)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def prepared(stock: Any, way: Way) -> Any:
    model = copy.deepcopy(stock)
    if hasattr(model.config, "num_experts"):
        model.set_experts_implementation(way.experts)
    for layer in model.model.layers if way.by_layer else ():
        layer.compile(backend="inductor" if model.device.type == "cuda" else "aot_eager")
    return model if way.accelerate is None else qt.accelerate(model, **way.accelerate)


def with_values_of(stock: Any, packed: Any) -> Any:
    """What a packed model is checked against."""
    model = copy.deepcopy(stock)
    model.load_state_dict(unpacked_state(packed, packed.state_dict()))
    return model


def _compiled(function: Callable[..., Tensor], way: Way, tiny: bool) -> Callable[..., Tensor]:
    if way.compile is None:
        return function
    options = way.compile
    if tiny:  # so that it needs no C++ compiler
        options = {
            "backend": Backend(generates_code=False) if "backend" in options else "aot_eager"
        }
    return torch.compile(function, dynamic=False, **options)


def _tokens(model: Any, *shape: int) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, shape, generator=seeded).to(model.device)


class Training:
    """Only the loss leaves the compiled function, so that a peer need not keep its logits."""

    def __init__(self, model: Any, way: Way, tiny: bool) -> None:
        self._model, self._ids = model.train(), _tokens(model, *((2, 8) if tiny else (4, 2048)))
        self._loss = _compiled(lambda x: model(x, labels=x, use_cache=False).loss, way, tiny)

    def step(self) -> tuple[Tensor, ...]:
        loss = self._loss(self._ids)
        return loss.detach(), *torch.autograd.grad(loss, list(self._model.parameters()))

    def outcome(self) -> Tensor:
        """The logarithms of the norms, in which a small gradient counts as much as a large one."""
        return torch.stack([x.float().norm().log() for x in self.step()])


class Decoding:
    """Each step adds a token to a static cache, until `rewind`."""

    def __init__(self, model: Any, way: Way, tiny: bool, batch: int) -> None:
        transformers, self._cached = import_module("transformers"), 8 if tiny else 512
        cache = self._cache = transformers.StaticCache(model.config, self._cached + 16)
        prompt, self._ids = _tokens(model, batch, self._cached + 1).split(self._cached, 1)
        self._ids = self._ids.contiguous()

        def logits(ids: Tensor) -> Tensor:
            return model(ids, None, None, cache, use_cache=True, logits_to_keep=1).logits

        if hasattr(model.config, "num_experts"):  # batched_mm would copy an expert for each token
            model.set_experts_implementation("grouped_mm")
        with torch.no_grad():
            model.eval()
            logits(prompt)
        if hasattr(model.config, "num_experts"):
            model.set_experts_implementation(way.experts)
        self._logits = _compiled(logits, way, tiny)

    def rewind(self) -> None:
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(self._cached)

    def step(self) -> Tensor:
        with torch.no_grad():
            return self._logits(self._ids)

    def outcome(self) -> Tensor:
        self.rewind()
        return self.step().float()


def first_step(name: str, label: str, tiny: bool) -> float:
    way = ways_for(name, "first_step", False)[label]
    stock = stock_model(name, tiny)
    run = cache(lambda: Training(prepared(stock, way), way, tiny))  # converting is timed too
    return wall_seconds(lambda: run().step(), 1, stock.device.type)


def main() -> None:
    name, label, size, path = sys.argv[1:]
    Path(path).write_text(json.dumps(first_step(name, label, size == "tiny")))
