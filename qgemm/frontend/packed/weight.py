"""The public class of a low-bit weight."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from qgemm import compat
from qgemm.errors import SpecError
from qgemm.frontend.packed.checkpoints import read_checkpoint
from qgemm.frontend.packed.decoders import OPERAND_KEYS
from qgemm.frontend.packed.formats import PlainWeight
from qgemm.frontend.packed.layout import Layout, lay_out, layout_named, plain_form, without_padding
from qgemm.frontend.packed.rounding import round_to_format
from qgemm.frontend.packed.state import VERSION, check_version


class PackedWeight:
    """An (n, k) or (experts, n, k) weight of few bits, laid out once for the kernels.

    Make one with `quantize` or `from_checkpoint`. As a product's `b`, it stands for
    `dequantize().mT`. See docs/packed.md.
    """

    __module__ = "qgemm"  # the name that pickles use

    def __init__(self, layout: Layout, parts: dict[str, Tensor]) -> None:
        """Both are the kernels' concern, and may change with the release."""
        self.layout, self.parts = layout, parts

    @staticmethod
    def quantize(weight: Tensor, format: str, group_size: int | None = None) -> "PackedWeight":
        """Rounds to the nearest "int4", "uint4", "int8", "uint8", "nf4", "mxfp4" or "nvfp4".

        For the first five, `group_size` is 32, 64, 128, or -1 for a whole row.
        """
        return pack(round_to_format(weight, format, group_size))

    @staticmethod
    def from_checkpoint(layout: str, tensors: Mapping[str, Tensor]) -> "PackedWeight":
        """One layer of "awq", "gptq", "gptq_v2", "compressed-tensors", "gpt-oss" or "modelopt",
        under the checkpoint's own names, with no loss. A first axis stacks experts."""
        return pack(read_checkpoint(layout, tensors))

    @property
    def shape(self) -> torch.Size:
        *experts, length, n = self.parts["codes"].shape
        return torch.Size((*experts, n, 2 * length if self.layout.nibbles else length))

    @property
    def format(self) -> str:
        return self.layout.format.name

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.parts.values())

    @property
    def device(self) -> torch.device:
        return self.parts["codes"].device

    @property
    def dtype(self) -> torch.dtype:
        """That of its stored codes. PEFT asks for it."""
        return self.parts["codes"].dtype

    @property
    def data(self) -> NoReturn:
        raise AttributeError(
            "a PackedWeight cannot be changed in place; merge an adapter before packing"
        )

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """The weight on that device: itself if it is there, and otherwise a finished copy."""
        if not isinstance(device, torch.device | str | int):
            raise SpecError(f"device is {device!r}; a PackedWeight moves, but keeps its format")
        moved = {name: tensor.to(device) for name, tensor in self.parts.items()}
        return self if moved["codes"] is self.parts["codes"] else settled(self.layout, moved)

    def dequantize(self) -> Tensor:
        """Its values, in fp32."""
        return plain_form(self.layout, self.parts).dequantize()

    @cached_property
    def operands(self) -> dict[str, Tensor]:
        """Its parts, under their keys in a call."""
        keys = OPERAND_KEYS[self.layout.format.micro is not None]
        parts = without_padding(self.layout, self.parts)
        return {keys[name]: x for name, x in parts.items() if name != "order"}

    def __getstate__(self) -> tuple[int, str, dict[str, Tensor]]:
        """The tensors as they lie, since torch's legacy format fills them only after unpickling."""
        return VERSION, self.layout.name, self.parts

    def __setstate__(self, state: tuple[int, str, dict[str, Tensor]]) -> None:
        check_version(state[0])
        self.layout, self.parts = layout_named(state[1]), state[2]
        finish_writing(self.parts["codes"])

    def __repr__(self) -> str:
        size = self.layout.group_size or (-1 if self.layout.whole_row else "unequal")
        return (
            f"PackedWeight({self.format}, shape={tuple(self.shape)}, group_size={size}, "
            f"device={self.device})"
        )


def pack(plain: PlainWeight) -> PackedWeight:
    return settled(*lay_out(plain))


def settled(layout: Layout, tensors: dict[str, Tensor]) -> PackedWeight:
    """A weight from tensors that may only just have been written."""
    finish_writing(tensors["codes"])
    return PackedWeight(layout, tensors)


def finish_writing(weight: Any) -> None:
    """Waits for the stream, since kernels load a constant `b` without waiting for earlier ones."""
    if type(weight) is Tensor and weight.is_cuda:
        with torch.cuda.device(weight.device):
            if compat.is_capturing():
                raise SpecError(
                    "a weight cannot be packed, moved or loaded while a CUDA graph is captured; "
                    "do it before"
                )
            torch.cuda.current_stream().synchronize()


torch.serialization.add_safe_globals([PackedWeight])
compat.register_container(
    PackedWeight,
    lambda weight: (weight.layout.name, weight.parts),
    lambda name, tensors: settled(layout_named(name), tensors),
)
