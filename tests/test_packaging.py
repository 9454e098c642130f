"""What can be seen without building. `make package` runs real installs."""

import ast
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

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


@pytest.mark.parametrize(
    ("name", "oldest", "newest"),
    [("nvidia-cutlass-dsl", "4.8.0", "4.9.0"), ("apache-tvm-ffi", "0.1.11", "0.1.16")],
)
def test_the_ranges_hold_the_ends_that_are_tried(name, oldest, newest):
    project = PROJECT["project"]
    needs = map(Requirement, project["dependencies"] + project["optional-dependencies"]["cu13"])
    ranges = [need.specifier for need in needs if need.name == name]
    assert ranges and all(oldest in allowed and newest in allowed for allowed in ranges)
    assert f"{name}=={oldest}" in (ROOT / ".ci/package").read_text()


def test_the_optional_parts_load_on_first_use():
    script = """
import sys, qgemm
assert not {"qgemm.torch", "qgemm.testing", "qgemm.bench", "jinja2"} & sys.modules.keys()
assert qgemm.torch.Linear is sys.modules["qgemm.torch"].Linear and not hasattr(qgemm, "torc")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
