"""A causal language model, whose training step never holds its logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qgemm.torch.loss import linear_cross_entropy
from qgemm.torch.products import autocast
from qgemm.torch.transformers.logits import deferred_logits
from qgemm.torch.transformers.projection import Projection, read_projection
from qgemm.torch.transformers.saving import PreTrained
from qgemm.torch.transformers.stock import name_of

_STOCK_LOSS = "transformers.loss.loss_utils.ForCausalLMLoss"


def _loss(x: Tensor, head: Projection, labels: Tensor, softcap: Any, keywords: Any) -> Tensor:
    """As transformers' `ForCausalLMLoss`."""
    ignored, count = keywords.get("ignore_index", -100), keywords.get("num_items_in_batch")
    target = keywords.get("shift_labels")
    if target is None:
        target = F.pad(labels[..., 1:], (0, 1), value=ignored)
    loss = linear_cross_entropy(
        x.flatten(0, -2),
        head.weight,
        target.flatten().to(x.device),
        head.bias,
        ignore_index=ignored,
        reduction="mean" if count is None else "sum",
        softcap=softcap,
    )
    if count is None:
        return loss
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


class CausalLM(PreTrained):
    replaces = r"\w+ForCausalLM"
    shows_signature = True
    vocabulary = """CausalLMOutputWithPast MoeCausalLMOutputWithPast attention_mask attentions
        aux_loss cache config device final_logit_softcapping hidden_states input_ids inputs_embeds
        int isinstance labels last_hidden_state lm_head load_balancing_loss_func logits loss
        loss_function model num_experts num_experts_per_tok output_router_logits past_key_values
        position_ids router_aux_loss_coef router_logits slice slice_logits_to_keep tanh to torch
        use_cache vocab_size"""

    def _softcap(self: Any) -> float | None:
        caps = "final_logit_softcapping" in self.stock_names
        return self.config.final_logit_softcapping if caps else None

    def _fused_head(self: Any, keywords: dict[str, Any]) -> Projection | None:
        """None unless this is a training step with the usual loss."""
        if keywords.get("labels") is None or not torch.is_grad_enabled():
            return None
        as_dict, kept = keywords.get("return_dict"), keywords.get("logits_to_keep", 0)
        as_dict = self.config.return_dict if as_dict is None else as_dict
        if torch.compiler.is_compiling() and not (self.training and as_dict):
            return None  # a graph cannot defer the logits, and these callers would miss them
        if not isinstance(kept, int) or kept or name_of(self.loss_function) != _STOCK_LOSS:
            return None
        head = read_projection(self.lm_head)
        return head if head is not None and not head.adapters and not head.is_packed else None

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        head = self._fused_head(keywords) if len(arguments) < 3 else None
        if head is None:
            return super().forward(*arguments, **keywords)
        labels, as_dict = keywords.pop("labels"), keywords.pop("return_dict", None)
        keywords.pop("logits_to_keep", None)
        if keywords.get("output_router_logits", False) is None:
            del keywords["output_router_logits"]  # the config decides
        outputs = self.model(*arguments, **keywords, return_dict=True)
        fields = {name: x for name, x in outputs.items() if name != "last_hidden_state"}

        x, softcap = autocast(outputs.last_hidden_state), self._softcap()
        head = head._replace(weight=autocast(head.weight))
        loss = _loss(x, head, labels, softcap, keywords)
        if "load_balancing_loss_func" in self.stock_names and "router_logits" in fields:
            mask = arguments[1] if len(arguments) > 1 else keywords.get("attention_mask")
            fields["aux_loss"] = self.stock_file.load_balancing_loss_func(
                fields["router_logits"], self.num_experts, self.num_experts_per_tok, mask
            )
            loss = loss + self.router_aux_loss_coef * fields["aux_loss"].to(loss.device)
        if not torch.compiler.is_compiling():
            fields["logits"] = deferred_logits(x, head.weight, head.bias, softcap)

        routed = "MoeCausalLMOutputWithPast" in self.stock_names
        file = self.stock_file
        result = (file.MoeCausalLMOutputWithPast if routed else file.CausalLMOutputWithPast)(
            loss=loss, **fields
        )
        as_dict = self.config.return_dict if as_dict is None else as_dict
        return result if as_dict else result.to_tuple()
