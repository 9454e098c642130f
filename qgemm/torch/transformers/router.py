"""A router, whose product chooses each token's experts in inference."""

from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.ir.reducing import MAX_TOP
from qgemm.frontend.spec import Spec
from qgemm.torch.products import product
from qgemm.torch.transformers import epilogues
from qgemm.torch.transformers.norm import operand_dtype
from qgemm.torch.transformers.stock import Converted, is_dense

_TOP_LOGITS = Spec(epilogue=epilogues.top_logits)


class Router(Converted):
    """fp32 stays transformers', since TF32 would change more choices. So does DeepSeek's router."""

    replaces = r"(Mixtral|Qwen3Moe|GptOss)TopKRouter"
    vocabulary = """F bias dim dtype float functional hidden_dim keepdim linear nn norm_topk_prob
        reshape softmax sum to top_k topk torch weight"""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, names = hidden_states, self.weight, self.stock_names
        narrow = x.itemsize == 2 and x.dtype == weight.dtype == operand_dtype(x)
        plain = x.dim() == 2 and is_dense(x) and is_dense(weight) and self.top_k <= MAX_TOP
        if torch.is_grad_enabled() or not (narrow and plain):
            return super().forward(x)
        among_all = "norm_topk_prob" in names and not self.norm_topk_prob
        tensors = {"a": x, "b": weight.mT, "bias": self.bias if "bias" in names else None}
        constants = {"k": self.top_k, "dtype": x.dtype, "sums": among_all}
        logits, best, ids, *logsumexp = product(_TOP_LOGITS, tensors | constants)
        shares = (best - logsumexp[0][:, None]).exp() if among_all else best.softmax(-1)
        is_mixtral = "mixtral" in self.stock_file.__name__  # it alone keeps them in fp32
        return logits, shares if is_mixtral else shares.to(x.dtype), ids
