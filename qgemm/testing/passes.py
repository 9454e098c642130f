"""The small kernels beside the products, each with tensors to run it on."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import qgemm
from qgemm.testing.judge import mismatch, on_cpu
from qgemm.testing.samples import bits
from qgemm.tuning.replicas import replicate, tensors_in

_NOISE = 1e-5


def _values(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)).bfloat16()


def _quantize_rows() -> partial[Any]:
    return partial(qgemm.quantize, x=_values(300, 328), scale="mx", dtype="e2m1")


def _quantize_blocked() -> partial[Any]:
    x = _values(300, 328).view(2, 150, 328)
    return partial(qgemm.quantize, x=x, scale="nvfp4", dtype="e2m1", scale_layout="blocked")


def _quantize_ragged() -> partial[Any]:
    ragged: dict[str, Any] = {
        "cu_seqlens": torch.tensor([3, 4, 4, 290]),
        "index": torch.arange(296) * 7 % 301 - 1,
    }
    return partial(
        qgemm.quantize, x=_values(300, 328), scale="128x128", dtype="e4m3", axis=0, **ragged
    )


def _dequantize() -> partial[Any]:
    values, scales = _quantize_rows()()
    return partial(qgemm.dequantize, values=values, scales=scales, scale="mx", dtype="e2m1")


def _combine() -> partial[Any]:
    routing = qgemm.route(torch.arange(300).view(100, 3) * 5 % 9 - 1, experts=8)
    return partial(qgemm.combine, y=_values(300, 328), routing=routing, weights=_values(100, 3))


def _route(tokens: int, top_k: int, experts: int) -> partial[Any]:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(-1, experts + 1, (tokens, top_k), generator=generator)
    return partial(qgemm.route, expert_ids=ids, experts=experts)


class PassCase(NamedTuple):
    name: str
    on_the_cpu: Callable[[], partial[Any]]

    def on(self, device: str) -> Callable[[], Any]:
        call = self.on_the_cpu()
        return partial(call.func, **replicate(call.keywords, device))

    def fault(self, device: str) -> str | None:
        results = (tensors_in(launch()) for launch in (self.on(device), self.on_the_cpu()))
        for actual, expected in zip(*results, strict=True):
            pair = [bits(t) if t.element_size() == 1 else t for t in (on_cpu(actual), expected)]
            if wrong := mismatch(pair[0], pair[1], _NOISE):
                return wrong
        return None


PASSES = (
    PassCase("pass/quantize", _quantize_rows),
    PassCase("pass/quantize-blocked", _quantize_blocked),
    PassCase("pass/quantize-ragged", _quantize_ragged),
    PassCase("pass/dequantize", _dequantize),
    PassCase("pass/combine", _combine),
    PassCase("pass/route", partial(_route, 8, 4, 32)),
    PassCase("pass/route-many", partial(_route, 1500, 3, 7)),
)
