"""A language model's next token from its hidden states, in one product that stores no logits."""

import math
from typing import Any

from torch import Tensor

import qgemm.language as ql
from qgemm.errors import SpecError
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.packed.weight import PackedWeight
from qgemm.frontend.sizes import holds, same_shape
from qgemm.frontend.spec import Spec
from qgemm.torch.heads import capped_logits, check_number, check_softcap
from qgemm.torch.products import product


@epilogue
def _sample(
    acc: ql.Value,
    bias: ql.PerColumn | None = None,
    softcap: ql.Scalar | None = None,
    temperature: ql.Scalar | None = None,
    temperatures: ql.PerRow | None = None,
    seed: ql.Scalar = 0,  # type: ignore[assignment]
) -> Any:
    """The argmax of logits plus Gumbel noise is a draw from their softmax."""
    logits = capped_logits(acc, bias, softcap)
    scale = temperature if temperatures is None else temperatures
    if scale is not None:
        # The largest noise comes from the smallest numbers, of which fp32 has the most.
        logits = logits - scale * ql.log(-ql.log1p(-ql.rand(seed)))
    return ql.argmax(logits, axis=1)


SAMPLE = Spec(epilogue=_sample)


def linear_sample(
    x: Tensor,
    weight: Tensor | PackedWeight,
    temperature: float | Tensor = 0.0,
    seed: int | Tensor = 0,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Each row's next token: the argmax of `F.linear(x, weight, bias)` at a temperature of 0, and
    else a draw from the softmax of those logits over the temperature.

    `temperature` may be a tensor, with one value or one for each row. The same `seed` gives the
    same draws, so change it at each step; under a CUDA graph, pass an int64 tensor.
    """
    _check(x, weight)
    shape = x.shape[:-1]
    rows = x.detach().reshape(math.prod(shape), x.shape[-1])
    tensors: dict[str, Any] = {"a": rows, "b": weight, "softcap": check_softcap(softcap)}
    if isinstance(weight, Tensor):
        tensors["b"] = weight.detach().mT
    tensors["bias"] = bias.detach() if isinstance(bias, Tensor) else bias
    if not isinstance(temperature, Tensor):
        if check_number("temperature", temperature, "0 or more") > 0:
            tensors |= {"temperature": temperature, "seed": seed}
    elif same_shape(temperature.shape, shape):
        tensors |= {"temperatures": temperature.detach().flatten(), "seed": seed}
    elif holds(temperature.numel() == 1):
        tensors |= {"temperature": temperature.detach(), "seed": seed}
    else:
        raise SpecError(
            f"temperature has shape {tuple(temperature.shape)}; it needs one element, or shape "
            f"{tuple(shape)}"
        )
    return product(SAMPLE, tensors).reshape(shape)


def _check(x: Any, weight: Any) -> None:
    if not (isinstance(x, Tensor) and isinstance(weight, (Tensor, PackedWeight))):
        raise SpecError(
            f"x is a {type(x).__name__} and weight is a {type(weight).__name__}; linear_sample "
            "needs a tensor, and a tensor or a PackedWeight"
        )
    matrix = len(weight.shape) == 2 and holds(weight.shape[0] > 0)
    if not (matrix and same_shape(x.shape[-1:], weight.shape[1:])):
        raise SpecError(
            f"x has shape {tuple(x.shape)} and weight has {tuple(weight.shape)}; they need "
            "(..., width) and (classes, width), with at least one class"
        )
