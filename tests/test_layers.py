"""The rules on who imports whom."""

import ast
import subprocess
import sys
from pathlib import Path

import qgemm

ROOT = Path(qgemm.__file__).parent


def files(pattern):
    found = sorted(ROOT.glob(pattern))
    assert found, f"{pattern} matches nothing, so its rule checks nothing"
    return found


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which these rules cannot see"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_planning_never_loads_the_dsl():
    script = """
import sys, qgemm.cli
qgemm.cli.main("plan --m 64 --n 64 --k 64 --json".split())
qgemm.cli.main("plan --m 64 --n 64 --k 64".split())
print({"cutlass", "tvm_ffi"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")
    for pattern in (
        "frontend/**/*.py",
        "planner/**/*.py",
        "serialization/*.py",
    ):
        for path in files(pattern):
            assert not [name for name in imports(path) if name.startswith("cutlass")], path


def test_a_backend_imports_only_itself_and_the_common_parts():
    seen = set()
    for path in files("backends/*/**/*.py"):
        own = path.relative_to(ROOT).parts[1]
        used = {name.split(".")[2] for name in imports(path) if name.startswith("qgemm.backends.")}
        assert used <= {own, "common"}, path
        seen |= used
    assert "common" in seen
