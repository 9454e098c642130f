"""Torch's private names sit in one module, and qgemm works without any of them."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qgemm

ROOT = Path(qgemm.__file__).parent
NAMED_TUPLE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(tree):
    """Those that a file reads or imports without defining them."""
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {
        node.attr for node in attributes if ast.unparse(node.value) not in ("self", "sys", "os")
    }
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            used |= {part for path in paths if "torch" in path for part in path.split(".")}
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            used.add(str(getattr(node.args[1], "value", "")))
    return set(filter(is_private, used - own - NAMED_TUPLE))


def test_no_other_file_touches_a_private_name():
    sample = "import torch._dynamo\nfrom torch.a import _b\nx._version\ngetattr(x, '_c')"
    assert foreign_private_names(ast.parse(sample)) == {"_dynamo", "_b", "_version", "_c"}
    trees = {path: ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
    assert foreign_private_names(trees.pop(ROOT / "compat.py"))
    about_torch = {path: tree for path, tree in trees.items() if "torch" in path.read_text()}
    assert len(about_torch) > 30
    assert not {p: names for p, t in about_torch.items() if (names := foreign_private_names(t))}


# Torch needs its own names, so they are hidden from qgemm alone. A fork shares the slow imports.
WITHOUT_EACH = """
import contextlib, os, pkgutil, sys, traceback, torch, torch._dynamo
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

def use(compiles):
    import qgemm, qgemm.bench.cases, qgemm.cli, qgemm.torch
    import qgemm.language as ql

    a, b = torch.randn(4, 32, requires_grad=True), torch.randn(32, 8, requires_grad=True)
    def product(a):
        return qgemm.matmul(qgemm.Spec(), a=a, b=b)
    for ours in (product(a), torch.func.vjp(product, a)[0]):
        gradients = [torch.autograd.grad(y.square().sum(), (a, b)) for y in (ours, a @ b)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(product(forward_ad.make_dual(a, a))).tangent
        torch.testing.assert_close(tangent, a @ b)
    with torch.autocast("cpu"):
        product(a).sum().backward()
        assert product(a).dtype == torch.bfloat16
    scaled = qgemm.quantize(torch.ones(4, 32), "mx", "e4m3")
    assert (qgemm.dequantize(*scaled, "mx") == 1).all()
    assert (qgemm.combine(torch.ones(2, 4), qgemm.route(torch.tensor([[0, 1]]), 2)) == 2).all()
    if compiles:
        torch.testing.assert_close(torch.compile(product, backend="eager")(a), a @ b)
        @qgemm.epilogue
        def applying(acc, fn: ql.constexpr):
            return fn(acc)
        spec = qgemm.Spec(epilogue=applying)
        applied = torch.compile(lambda fn: qgemm.matmul(spec, a=a, b=b, fn=fn), backend="eager")
        for factor in (2, 3):
            fn = (lambda s: lambda x: x * s)(factor)
            with contextlib.suppress(qgemm.SpecError):  # the one feature that may be lost
                torch.testing.assert_close(applied(fn), a @ b * factor)

def resolve_without(hidden, resolve=pkgutil.resolve_name):
    def find(name):
        if name in hidden:
            raise AttributeError(name)
        return resolve(name)
    return find

torch.set_num_threads(1)
names, failed = sys.argv[2:], []
for hidden in [[name] for name in names] if sys.argv[1] == "each" else [names]:
    if not os.fork():
        pkgutil.resolve_name = resolve_without(hidden)
        try:
            use(compiles=any(name.startswith("torch._dynamo") for name in hidden))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    failed += hidden * bool(os.wait()[1])
print(failed)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_qgemm_is_right_without_any_private_name():
    assert_right_without("all")


@pytest.mark.sampled(0)
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_qgemm_is_right_without_each_private_name():
    assert_right_without("each")


def assert_right_without(which):
    names = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', (ROOT / "compat.py").read_text())))
    assert len(names) > 15
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-c", WITHOUT_EACH, which, *names]
    assert subprocess.check_output(command, text=True) == "[]\n"
