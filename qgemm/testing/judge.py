"""Runs a case, and judges all that it wrote against the reference on the CPU."""

from collections.abc import Iterator, Mapping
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
        memory = {name: memory_of(tensor) for name, tensor in named.items()}
        moved = replicate({"tensors": self.originals, "memory": memory}, device)
        self.tensors, self._memory = moved["tensors"], moved["memory"]
        target = case.subject.target if device == "cpu" else None
        self.plan = case.plan(self.tensors, target)
        self.launch = partial(qgemm.matmul, case.spec, self.tensors, plan=self.plan)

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
            written = any(original is out for out in outputs)
            before, after = memory_of(original), self._memory[name].cpu()
            if count := stray_bytes(before, after, original if written else None):
                where = f"outside {name}" if written else f"in the memory of the input {name}"
                yield f"{count} bytes were written {where}"

    def _mismatches(self, actual: list[Tensor]) -> Iterator[str]:
        program, template = self.plan.problem.program, self.case.subject.template
        given = self.originals
        if self.plan.problem.desc.arithmetic.decodes_to_bytes and self.tensors["a"].is_cuda:
            given = with_exact_weights(given)
        expected = _expected(self.case.spec, program, given)
        narrow = all(template.element(name).narrow_float for name in "ab")
        narrow |= _has_prologue(self.case.spec)  # whose values may round the other way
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
        options: dict[str, Any] = {"scale_layout": "blocked"} if how.quantizer.blocked else {}
        if self.case.spec.varlen == "m" and (how.axis == 0 or how.quantizer.blocked):
            key = "cu_rows" if how.axis else "cu_seqlens"
            options[key] = boundaries(self.originals, self.case.sizes.m)
        kind, element = map(str, how.quantizer[:2])
        return qgemm.dequantize(values, scales, kind, element, how.axis - 2, **options)


def on_cpu(tensor: Tensor) -> Tensor:
    return bits(tensor).cpu().view(tensor.dtype)


def with_exact_weights(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """W4A8 rounds no weight. The reference rounds them to a's type, and fp16 holds each."""
    return {**tensors, "a": tensors["a"].half()}


def _has_prologue(spec: qgemm.Spec) -> bool:
    return spec.a_prologue is not None or spec.b_prologue is not None


def _expected(spec: qgemm.Spec, program: Program, tensors: Mapping[str, Any]) -> list[Tensor]:
    """In float64, except for narrow operands and a prologue's, which must be rounded to 16 bits."""
    wide = dict(tensors)
    floats = all(dtypes.name_of(tensors[name].dtype) in dtypes.FLOATS for name in "ab")
    if floats and not _has_prologue(spec):
        wide |= {name: tensors[name].double() for name in "ab"}
    if tensors["out"]:
        wide["out"] = tuple(
            out.to(out.dtype if output.dtype else torch.float64, copy=True)
            for out, output in zip(tensors["out"], program.outputs, strict=True)
        )
    return tensors_in(qgemm.reference(replace(spec, out_dtype=torch.float64), wide))


def stray_bytes(before: Tensor, after: Tensor, output: Tensor | None) -> int:
    """How many bytes of an allocation have changed, other than those of an output that is in it."""
    changed = (before != after).view(torch.uint8)
    if output is not None:
        view = output.shape, output.stride(), output.storage_offset()
        changed.view(bits(output).dtype).as_strided(*view).zero_()
    return int(changed.count_nonzero())


def mismatch(
    actual: Tensor, expected: Tensor, noise: float, relative: float | None = None, overlap: int = 0
) -> str | None:
    """Judges each 16x16 tile by its own error, so that a few wrong values cannot hide.

    A value may be off by `noise`, and by `relative` of its size: by default `noise` and rounding.
    With `overlap`, a tile takes in that many of the rows and columns before it.
    """
    if actual.shape != expected.shape:
        return f"its shape is {tuple(actual.shape)}, not {tuple(expected.shape)}"
    actual, expected = torch.atleast_2d(actual), torch.atleast_2d(expected)
    if actual.is_floating_point() and actual.numel():
        if relative is None:
            relative = noise + sum(torch.finfo(t.dtype).eps / 2 for t in (actual, expected))
        wrong = _wrong_floats(actual.double(), expected.double(), noise, relative, overlap)
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    places = wrong.nonzero()
    first = tuple(places[0].tolist())
    return (
        f"{len(places):,} of {wrong.numel():,} values are wrong, from {places.amin(0).tolist()} "
        f"to {places.amax(0).tolist()}; {list(first)} is {float(actual[first]):.6g}, not "
        f"{float(expected[first]):.6g}"
    )


def _wrong_floats(
    actual: Tensor, expected: Tensor, noise: float, relative: float, overlap: int
) -> Tensor:
    finite, (rows, columns) = expected.isfinite(), actual.shape[-2:]
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if (wrong := torch.where(finite, ~actual.isfinite(), differs)).any():
        return wrong

    def by_tile(values: Tensor) -> Tensor:
        squares = F.pad(values.square().reshape(-1, 1, rows, columns), (overlap, _TILE - 1) * 2)
        return F.avg_pool2d(squares, _TILE + overlap, _TILE).sqrt()

    error, size = (x.abs().masked_fill(~finite, 0) for x in (actual - expected, expected))
    bad = by_tile(error) > relative * by_tile(size) + noise * by_tile(finite.double())
    if not bad.any():
        return wrong
    tiles = bad.repeat_interleave(_TILE, -2).repeat_interleave(_TILE, -1)
    in_bad_tile = tiles[..., :rows, :columns].reshape(actual.shape)
    culprits = in_bad_tile & (error > relative * size + noise)
    return culprits if culprits.any() else in_bad_tile
