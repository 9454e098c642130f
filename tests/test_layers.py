"""The rules on imports that import-linter cannot hold. The others are in pyproject.toml."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import qgemm

ROOT = Path(qgemm.__file__).parent


def imports(path, modules):
    """Those in functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)


def test_no_modules_import_each_other_in_a_circle():
    modules = {
        ".".join(p.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): p
        for p in ROOT.rglob("*.py")
    }
    graph = {name: set(imports(path, modules)) for name, path in modules.items()}
    assert "qgemm.torch.products" in graph["qgemm.api"]
    TopologicalSorter(graph).prepare()  # its CycleError names the circle


def test_planning_never_loads_the_dsl():
    script = """
import sys, qgemm.cli
qgemm.cli.main("plan --m 64 --n 64 --k 64 --json".split())
qgemm.cli.main("plan --m 64 --n 64 --k 64".split())
print({"cutlass", "tvm_ffi"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")
