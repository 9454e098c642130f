"""The gradients of `a` and `b` from the accumulator's, as products, in each mode."""

import math
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.epilogue import Epilogue, TracedEpilogue
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.sizes import known, known_shape
from qgemm.frontend.spec import Layout, Spec, variant
from qgemm.reference import gather_rows

Matmul = Callable[..., Any]  # takes a spec, tensors and optionally a plan
Product = tuple[Spec, dict[str, Any]]

GROUP_KEYS = ("cu_seqlens", "offs", "counts", "expected_rows")
_DENSE = Spec()


class Like(NamedTuple):
    """What a gradient must look like. In its tensor's layout, autograd keeps it without a copy."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout

    @staticmethod
    def of(tensor: Tensor) -> "Like":
        matrix = tensor.dim() >= 2
        by_columns = matrix and known(tensor.stride(-2) == 1) and not known(tensor.stride(-1) == 1)
        return Like(tuple(tensor.shape), tensor.dtype, "col" if by_columns else "row")

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def transposed(self) -> "Like":
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return Like(shape, self.dtype, "row" if self.layout == "col" else "col")

    def spec(self, batch: tuple[int, ...], **fields: Any) -> Spec:
        """For a product that gives this gradient, in fp32 if its batches are still to be summed."""
        whole = known(math.prod(batch) == math.prod(self.shape[:-2]))
        dtype = self.dtype if whole else self.sum_dtype
        return Spec(out_layout=self.layout, out_dtype=dtype, **fields)

    def fit(self, gradient: Tensor) -> Tensor:
        """Undoes broadcasting."""
        if known_shape(gradient.shape, self.shape):
            return cast(gradient, self.dtype)
        if not known(gradient.numel() == math.prod(self.shape)):
            sizes = zip_longest(reversed(gradient.shape), reversed(self.shape), fillvalue=1)
            axes = [-1 - i for i, (size, kept) in enumerate(sizes) if not known(size == kept)]
            gradient = gradient.sum(axes)
        return cast(gradient.reshape(self.shape), self.dtype)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a `to` that does nothing costs the host a dispatch."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def empty_product(
    epilogue: Epilogue | TracedEpilogue, varlen: Any, shapes: Shapes, like: Tensor
) -> Product:
    """A product with an empty K: one pass of an epilogue over its arguments."""
    a = like.new_empty((*shapes.batch, shapes.m, 0))
    b = like.new_empty((*shapes.groups, 0, shapes.n))
    spec = variant(_DENSE, varlen=None if varlen == "k" else varlen, epilogue=epilogue)
    return spec, {"a": a, "b": b}


def given_also(matmul: Matmul, **more: Tensor) -> Matmul:
    """`matmul`, with more tensors in its product."""
    return lambda spec, tensors: matmul(spec, tensors | more)


def groups_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in GROUP_KEYS if name in arguments}


def count_groups(arguments: Mapping[str, Any]) -> int:
    name = next(name for name in GROUP_KEYS if name in arguments)
    return arguments[name].shape[0] - (name == "cu_seqlens")


def backward_rows(
    spec: Spec, arguments: Mapping[str, Any], d_acc: Tensor
) -> tuple[Spec, dict[str, Any]]:
    """The product whose rows are the gradients of the rows that the forward product read."""
    if spec.varlen == "k":  # there they are columns of a
        return Spec(varlen="m"), groups_of(arguments) | {"a": arguments["b"], "b": d_acc.mT}
    product = Spec(varlen=spec.varlen, batch_invariant=spec.batch_invariant)
    return product, groups_of(arguments) | {"a": d_acc, "b": arguments["b"].mT}


def gradient_of_a(
    spec: Spec, arguments: Mapping[str, Any], d_acc: Tensor, like: Like, matmul: Matmul
) -> Tensor:
    product, tensors = backward_rows(spec, arguments, d_acc)
    along_k = spec.varlen == "k"
    like = like.transposed if along_k else like
    if spec.gather:
        rows = matmul(variant(product, out_dtype=like.sum_dtype), tensors)
        gradient = _sum_repeated_rows(rows, arguments["a_index"], like.shape[-2])
    elif spec.varlen:
        gradient = matmul(product, tensors)
    else:
        product = like.spec(d_acc.shape[:-2], batch_invariant=spec.batch_invariant)
        gradient = matmul(product, tensors)
    return like.fit(gradient).mT if along_k else like.fit(gradient)


def gradient_of_second(
    name: str, spec: Spec, arguments: Mapping[str, Any], d_acc: Tensor, like: Like, matmul: Matmul
) -> Tensor:
    """Of "a2" or "b2". Their product has the result's rows, and no ragged K."""
    varlen = None if spec.varlen == "k" else spec.varlen
    product = Spec(varlen=varlen, batch_invariant=spec.batch_invariant)
    given = groups_of(arguments) if varlen else {}
    if name == "b2":
        a2 = cast(arguments["a2"], d_acc.dtype).expand(*d_acc.shape[:-1], -1)
        return like.fit(gradient_of_b(product, given | {"a": a2}, d_acc, like, matmul))
    b2 = cast(arguments["b2"], d_acc.dtype)
    b2 = b2.expand(count_groups(given), -1, -1) if varlen else b2
    return gradient_of_a(product, given | {"b": b2}, d_acc, like, matmul)


def _sum_repeated_rows(rows: Tensor, index: Tensor, tokens: int) -> Tensor:
    """An index out of range adds to a spare row, which is dropped."""
    *batch, _, width = rows.shape
    matrices = math.prod(batch)
    places = torch.where((index >= 0) & (index < tokens), index.long(), tokens)
    firsts = torch.arange(matrices, device=rows.device).reshape(*batch, 1) * (tokens + 1)
    total = rows.new_zeros((matrices * (tokens + 1), width))
    total.index_add_(0, (places + firsts).flatten(), rows.flatten(0, -2))
    return total.reshape(*batch, tokens + 1, width)[..., :tokens, :]


def gradient_of_b(
    spec: Spec, arguments: Mapping[str, Any], d_acc: Tensor, like: Like, matmul: Matmul
) -> Tensor:
    a, batch = arguments["a"], d_acc.shape[:-2]
    index = arguments["a_index"] if spec.gather else None
    if spec.varlen in ("m", "k"):
        # A ragged M becomes a ragged K, and the other way round.
        product = Spec(varlen="m", gather=spec.gather)
        if spec.varlen == "m":
            product = Spec(varlen="k", gather=spec.gather, out_layout=like.layout)
        gathered = {} if index is None else {"a_index": index}
        return matmul(product, groups_of(arguments) | gathered | {"a": a.mT, "b": d_acc})
    if spec.varlen == "masked":  # the rows past each count may hold anything
        rows = torch.arange(a.shape[-2], device=a.device)
        owned = (rows < arguments["counts"][:, None])[..., None]
        a, d_acc = torch.where(owned, a, 0), torch.where(owned, d_acc, 0)
    elif index is not None and not batch:  # only a ragged K can be gathered: make it one group
        one_group = Spec(varlen="k", gather=True, out_layout=like.layout)
        end = torch.full((1,), index.shape[0], dtype=torch.int32, device=a.device)
        return matmul(one_group, {"a": a.mT, "b": d_acc, "a_index": index, "offs": end})[0]
    elif index is not None:
        a = gather_rows(a, index)
    if batch and known(math.prod(like.shape[:-2]) == 1):  # a shared b sums the batches along K
        a, d_acc, batch = a.flatten(0, -2), d_acc.flatten(0, -2), torch.Size()
    return like.fit(matmul(like.spec(batch), {"a": a.mT, "b": d_acc}))
