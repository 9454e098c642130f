"""What can be seen without building. `make package` runs real installs."""

import ast
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE, PROJECT = ROOT / "qgemm", tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_every_file_is_shipped():
    files = {p for p in PACKAGE.rglob("*") if p.is_file() and "__pycache__" not in p.parts}
    patterns = PROJECT["tool"]["setuptools"]["package-data"]["qgemm"]
    data = {path for pattern in patterns for path in PACKAGE.glob(pattern)}
    assert {path for path in files if path.suffix != ".py"} == data
    assert PACKAGE / "py.typed" in data


def test_every_import_is_a_dependency():
    imported = set()
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("bench/*")):  # its peers are optional
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [n.name for n in node.names]
                imported |= {name.partition(".")[0] for name in names}
    declared = " ".join(PROJECT["project"]["dependencies"])
    owners = metadata.packages_distributions() | {"cutlass": ["nvidia-cutlass-dsl"]}
    for module in imported - sys.stdlib_module_names - {"qgemm"}:
        assert any(name.lower().replace("_", "-") in declared for name in owners[module]), module


def test_the_optional_parts_load_on_first_use():
    script = """
import sys, qgemm
assert not {"qgemm.torch", "qgemm.checks", "qgemm.bench", "jinja2"} & sys.modules.keys()
assert qgemm.torch.Linear is sys.modules["qgemm.torch"].Linear and not hasattr(qgemm, "torc")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
