"""The benchmark's products in FP8 and FP4."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import qgemm
from qgemm import Spec
from qgemm.bench.cases import WORKLOADS, BenchCase, Contender, Tensors, by_scaled_mm, operands
from qgemm.bench.dense import plain_case
from qgemm.bench.experts import expert_products
from qgemm.frontend.formats.scale_kinds import scale_kind

_K_AXIS = {"a": -1, "b": -2}


def _quantized(t: Tensors, dtype: Any, **kinds: str) -> Tensors:
    for name, kind in kinds.items():
        t[name], t[f"{name}_scale"] = qgemm.quantize(t[name], kind, dtype, _K_AXIS[name])
    return t


def _dequantized(t: Tensors, name: str, kind: str, dtype: Any) -> Tensor:
    return qgemm.dequantize(t[name], t[f"{name}_scale"], kind, dtype, _K_AXIS[name]).bfloat16()


def _narrow(t: Tensors) -> Tensors:
    return {key: value for key, value in t.items() if not key.startswith("wide")}


def fp8_cases() -> Iterator[BenchCase]:
    def make(m: int, n: int, k: int, a: str, b: str) -> Tensors:
        t = _quantized(operands([], m, n, k), torch.float8_e4m3fn, a=a, b=b)
        if scale_kind(a).along_k:  # the strides that torch asks for
            t |= {key: t[key].mT.contiguous().mT for key in ("a_scale", "b_scale")}
        return t

    kinds = {"tensor": ("tensor",) * 2, "channel": ("channel",) * 2, "block": ("1x128", "128x128")}
    for label, (a, b) in kinds.items():
        for name, (m, n, k) in WORKLOADS["fp8"].items():
            spec, inputs = Spec(a_scale=a, b_scale=b), partial(make, m, n, k, a, b)
            flops = 2 * m * n * k
            yield BenchCase(f"fp8.{label}.{name}", flops, inputs, spec, {"torch": by_scaled_mm})


def _narrow_case(wide: BenchCase, name: str, dtype: Any, spec: Spec, **kinds: str) -> BenchCase:
    """A case in a narrow format, beside the same product on bf16 copies of its values."""

    def make() -> Tensors:
        t = _quantized(wide.make(), dtype, **kinds)
        return t | {f"wide {x}": _dequantized(t, x, kind, dtype) for x, kind in kinds.items()}

    def in_bf16(contender: Contender, t: Tensors) -> Tensor:
        plain = {key: value for key, value in _narrow(t).items() if not key.endswith("_scale")}
        return contender(plain | {x: t[f"wide {x}"] for x in kinds})

    peers: dict[str, Contender] = {"torch": partial(in_bf16, wide.peers["torch"])}
    baselines = (("qgemm_bf16", partial(in_bf16, wide.run)),)
    return BenchCase(f"narrow.{name}", wide.flops, make, spec, peers, None, baselines, _narrow)


def narrow_cases() -> Iterator[BenchCase]:
    up = next(expert_products("", **WORKLOADS["moe"]["qwen3_30b"]))
    assert up.spec is not None
    spec = replace(up.spec, a_scale="1x128", b_scale="128x128")
    yield _narrow_case(up, "qwen3_30b.up.fp8", torch.float8_e4m3fn, spec, a="1x128", b="128x128")
    mxfp4 = Spec(b_dtype="e2m1", b_scale="mx")
    for name in ("dense.llama8b_qkv", "skinny.decode_1", "skinny.decode_16"):
        yield _narrow_case(plain_case(name), f"{name.split('.')[1]}.mxfp4", "e2m1", mxfp4, b="mx")


def block_scaled_cases() -> Iterator[BenchCase]:
    """Beside bf16 copies of the values, and torch's own kernel where the GPU has one."""

    def make(sizes: list[int], kind: str, dtype: torch.dtype, layout: str) -> Tensors:
        t = operands([], *sizes)
        for name, axis in _K_AXIS.items():
            pair = qgemm.quantize(t[name], kind, dtype, axis, scale_layout=layout)[:2]
            t[name], t[f"{name}_scale"] = pair
            wide = qgemm.dequantize(pair[0], pair[1], kind, dtype, axis, scale_layout=layout)
            t[f"wide {name}"] = wide.bfloat16()
        return t

    formats = {"mxfp8": ("mx", torch.float8_e4m3fn), "nvfp4": ("nvfp4", torch.float4_e2m1fn_x2)}
    for label, layout in product(formats, ("blocked", "plain")):
        kind, dtype = formats[label]
        spec = Spec(a_scale=kind, b_scale=kind, scale_layout=layout)
        peers: dict[str, Contender] = {"torch": lambda t: t["wide a"] @ t["wide b"]}
        peers |= {"scaled_mm": by_scaled_mm} if layout == "blocked" else {}
        for shape, (m, n, k) in WORKLOADS["block_scaled"].items():
            inputs = partial(make, [m, n, k], kind, dtype, layout)
            name = f"block_scaled.{label}.{layout}.{shape}"
            yield BenchCase(name, 2 * m * n * k, inputs, spec, peers, select=_narrow)
