"""Products of every mode for the gradient tests, and a record of the launches that a pass makes."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch
from harness import DEVICE, as_tuple, ints, offsets, rand
from random_epilogues import random_case

import qgemm
from qgemm import Spec
from qgemm.frontend.call import check_call
from qgemm.runtime import dispatch
from qgemm.torch.operators import arguments_read, with_program

MODES = (
    "dense", "batched", "shared_b", "shared_a", "gather", "batched_gather", "m", "m_gather", "k",
    "k_gather", "masked",
)  # fmt: skip


def product_in(mode, m, n, k, dtype=torch.float64):
    """A spec's fields and its tensors: with an empty group, unowned rows and padding indices."""

    def matrix(*shape, order="row"):
        return rand(*shape, dtype=dtype, order=order, scale=k**-0.25)

    def index(count, *batch, tokens):
        drawn = torch.randint(tokens, (*batch, count), device=DEVICE)
        drawn[..., 1], drawn[..., 2] = -1, drawn[..., 0]
        return drawn

    def groups(total):
        return offsets([total // 3, 0, total // 2], start=1)

    fields = {"gather": mode.endswith("gather")}
    weights = matrix(3, k, n, order="col")
    if mode in ("m", "m_gather"):
        fields["varlen"], tensors = "m", {"a": matrix(m, k), "b": weights, "cu_seqlens": groups(m)}
    elif mode in ("k", "k_gather"):
        tensors = {"a": matrix(m, k, order="col"), "b": matrix(k, n), "offs": groups(k)[1:]}
        fields["varlen"] = "k"
    elif mode == "masked":
        tensors = {"a": matrix(3, m, k), "b": weights, "counts": ints([m // 2, 0, m])}
        fields["varlen"] = "masked"
    else:
        a = matrix(2, 3, m, k) if mode in ("batched", "shared_b") else matrix(m, k)
        tensors = {"a": a, "b": weights if mode in ("batched", "shared_a") else weights[0]}
    if mode == "k_gather":
        tensors["a_index"] = index(k, tokens=k)
    elif fields["gather"]:
        tensors["a_index"] = index(m, *([2] if mode == "batched_gather" else []), tokens=m)
    return fields, tensors


def random_product(seed, mode, m=7, n=64, k=8, dtype=torch.float64):
    """With a random epilogue. In float64 none of its outputs is rounded."""
    fields, tensors = product_in(mode, m, n, k, dtype)
    epilogue, arguments, _ = random_case(seed, rand(m, n, dtype=torch.float64))
    spec = Spec(epilogue=epilogue, **fields)
    if dtype != torch.float64:
        return spec, tensors | arguments
    tensors |= {name: x.double() if is_float(x) else x for name, x in arguments.items()}
    call = check_call(spec, tensors)
    outputs = tuple(replace(o, dtype=None) if o.is_matrix else o for o in call.program.outputs)
    program = replace(call.program, outputs=outputs)
    return with_program(spec, "unrounded", program), arguments_read(call)


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def leaves(tensors, names=None, dtype=None):
    """Fresh copies, of which the named ones, or all that can, require gradients."""
    return {
        name: x.detach().to(dtype or x.dtype).requires_grad_(names is None or name in names)
        if is_float(x)
        else x
        for name, x in tensors.items()
    }


def gradients(function, tensors, seed=0):
    """Of a random projection of the finite results. One that nothing reaches is zero."""
    generator = torch.Generator().manual_seed(seed)
    tracked = {name: x for name, x in tensors.items() if is_float(x) and x.requires_grad}
    results = [x for x in as_tuple(function(tensors)) if x.requires_grad]
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    found = torch.autograd.grad(results, list(tracked.values()), upstream, materialize_grads=True)
    return dict(zip(tracked, found, strict=True))


def assert_near(actual, expected, tolerance):
    """Two dicts of tensors, each by its relative error."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        error, size = (actual[name].double() - wanted).norm(), wanted.double().norm()
        assert error <= tolerance * size + 1e-12, f"{name}: relative error {error / size:.2e}"


@contextlib.contextmanager
def launches():
    """The checked call of each product that runs on CPU or meta tensors."""
    with mock.patch.object(dispatch, "run_reference", wraps=dispatch.run_reference) as spy:
        calls = []
        yield calls
        calls += [invocation.args[0] for invocation in spy.call_args_list]


def plan_of(call, target=None):
    out = tuple(call.arguments.get(f"out[{i}]") for i in range(len(call.results)))
    tensors = {name: x for name, x in call.arguments.items() if not name.startswith("out[")}
    return qgemm.plan(call.spec, tensors | {"out": out}, target)


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        yield saved
