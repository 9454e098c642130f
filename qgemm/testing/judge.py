"""Runs a case, and judges all that it wrote against the reference on the CPU."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.scales import boundaries
from qgemm.frontend.ir.program import Program, output_name
from qgemm.testing.cases import Case
from qgemm.testing.layouts import POISON
from qgemm.testing.samples import bits
from qgemm.tuning.replicas import memory_of, replicate, tensors_in

_TILE = 16
# The error that a sum of order one may have. Narrow floats' tensor cores keep fewer bits.
_NOISE, _NARROW_NOISE = 1e-4, 4e-3


class Trial:
    """A case's tensors on a device, with the memory round them."""

    def __init__(self, case: Case, device: str, tensors: dict[str, Any] | None = None) -> None:
        self.case, self.originals = case, tensors or case.tensors()
        named = {name: v for name, v in self.originals.items() if isinstance(v, Tensor)}
        named |= {output_name(i): out for i, out in enumerate(self.originals["out"] or ())}
        self._named = named
        moved = replicate(
            {"tensors": self.originals, "memory": {n: memory_of(t) for n, t in named.items()}},
            device,
        )
        self.tensors, self._memory = moved["tensors"], moved["memory"]
        target = case.subject.target if device == "cpu" else None
        self.plan = case.plan(self.tensors, target)
        self.launch: Callable[[], Any] = partial(
            qgemm.matmul, case.spec, self.tensors, plan=self.plan
        )

    def fault(self) -> str | None:
        """Launches, and says what is wrong."""
        if self.tensors["out"] is None:  # the allocator will hand this memory out again
            for stale in tensors_in(self.launch()):
                memory_of(stale).fill_(POISON)
            del stale
        actual = list(map(on_cpu, tensors_in(self.launch())))
        return next(self._stray_writes(), None) or next(self._mismatches(actual), None)

    def _stray_writes(self) -> Iterator[str]:
        outputs = self.originals["out"] or ()
        for name, original in self._named.items():
            before, after = memory_of(original), self._memory[name].to("cpu", copy=True)
            written = any(original is out for out in outputs)
            if written:
                view = original.shape, original.stride(), original.storage_offset()
                after.view(bits(original).dtype).as_strided(*view).copy_(bits(original))
            if not torch.equal(before, after):
                where = f"outside {name}" if written else f"in the memory of the input {name}"
                yield f"{int((before != after).sum())} bytes were written {where}"

    def _mismatches(self, actual: list[Tensor]) -> Iterator[str]:
        program, template = self.plan.problem.desc.program, self.case.subject.template
        expected = _expected(self.case.spec, program, self.originals)
        narrow = all(template.element(name).narrow_float for name in "ab")
        for i, output in enumerate(program.outputs):
            pair, noise = [actual[i], expected[i]], _NARROW_NOISE if narrow else _NOISE
            if how := output.quantized:
                if how.part == "scales":
                    continue
                pair = [self._dequantize(how, *both[i : i + 2]) for both in (actual, expected)]
                # A value near a tie may round the other way.
                noise = max(0.6 / 2**how.quantizer.element.mantissa_bits, 0.08)
            if wrong := mismatch(pair[0], pair[1], noise):
                yield f"{output_name(i)}: {wrong}"

    def _dequantize(self, how: Any, values: Tensor, scales: Tensor) -> Tensor:
        ragged = how.axis == 0 and self.case.spec.varlen == "m"
        bounds = boundaries(self.originals, self.case.sizes.m) if ragged else None
        kind, element = map(str, how.quantizer[:2])
        return qgemm.dequantize(values, scales, kind, element, how.axis - 2, cu_seqlens=bounds)


def on_cpu(tensor: Tensor) -> Tensor:
    return bits(tensor).cpu().view(tensor.dtype)


def _expected(spec: qgemm.Spec, program: Program, tensors: Mapping[str, Any]) -> list[Tensor]:
    """In float64, except that narrow operands are multiplied in fp32."""
    wide = dict(tensors)
    if all(dtypes.name_of(tensors[name].dtype) in dtypes.FLOATS for name in "ab"):
        wide |= {name: tensors[name].double() for name in "ab"}
    if tensors["out"]:
        wide["out"] = tuple(
            out.to(out.dtype if output.dtype else torch.float64, copy=True)
            for out, output in zip(tensors["out"], program.outputs, strict=True)
        )
    return tensors_in(qgemm.reference(replace(spec, out_dtype=torch.float64), wide))


def mismatch(actual: Tensor, expected: Tensor, noise: float) -> str | None:
    """Judges each 16x16 tile by its own error, so that a few wrong values cannot hide."""
    if actual.shape != expected.shape:
        return f"its shape is {tuple(actual.shape)}, not {tuple(expected.shape)}"
    exact = not actual.is_floating_point()
    rounding = 0 if exact else sum(torch.finfo(t.dtype).eps / 2 for t in (actual, expected))
    actual, expected = (torch.atleast_2d(t.double()) for t in (actual, expected))
    wrong = actual != expected
    if not exact:
        finite = expected.isfinite()
        wrong = torch.where(
            finite, ~actual.isfinite(), wrong & ~(actual.isnan() & expected.isnan())
        )
    if not exact and wrong.numel() and not wrong.any():
        error = (actual - expected).nan_to_num(0)
        size = _tile_norms(expected.nan_to_num(0, 0, 0))
        bad = _tile_norms(error) > (rounding + noise) * size + noise * _tile_norms(finite.double())
        if bad.any():
            tiles = bad.repeat_interleave(_TILE, -2).repeat_interleave(_TILE, -1)
            in_bad_tile = tiles[..., : error.shape[-2], : error.shape[-1]]
            wrong = in_bad_tile & (error.abs() > (rounding + noise) * expected.abs() + noise)
    if not wrong.any():
        return None
    places = wrong.nonzero()
    first = tuple(places[0].tolist())
    return (
        f"{len(places):,} of {wrong.numel():,} values are wrong, from {places.amin(0).tolist()} "
        f"to {places.amax(0).tolist()}; {list(first)} is {float(actual[first]):.6g}, not "
        f"{float(expected[first]):.6g}"
    )


def _tile_norms(values: Tensor) -> Tensor:
    padded = F.pad(values.square(), (0, -values.shape[-1] % _TILE, 0, -values.shape[-2] % _TILE))
    return padded.unflatten(-1, (-1, _TILE)).sum(-1).unflatten(-2, (-1, _TILE)).sum(-2).sqrt()
