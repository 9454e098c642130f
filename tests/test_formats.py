"""Formats are records: nothing else tests their names, and a new one is one entry."""

import ast
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qgemm
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.elements import ELEMENTS, NARROW, element_named
from qgemm.frontend.formats.scale_kinds import SCALE_KINDS, UNSCALED, scale_kind
from qgemm.frontend.operands import Operand
from qgemm.frontend.storage import Storage
from qgemm.lowering.arithmetic import lower

ROOT = Path(qgemm.__file__).parent
# Wide types are also dtypes of the epilogue, so their names count only beside a record.
NAMES = {*SCALE_KINDS, *(n for x in NARROW for n in (x.name, x.alias, x.ptx, x.packed_dtype) if n)}
RECORDS = {"element", "staged"}


def name_tests(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue):
            sides = [node.left, *node.comparators] if type(node) is ast.Compare else [node.value]
            parts = [part for side in sides for part in getattr(side, "elts", [side])]
            texts = {x.value for x in parts if isinstance(x, ast.Constant)}
            fields = {x.attr for x in ast.walk(node) if isinstance(x, ast.Attribute)}
            if texts & NAMES or (texts & ELEMENTS.keys() and fields & RECORDS):
                yield ast.unparse(node)


def test_no_code_compares_the_name_of_a_format():
    samples = 'kind == "mx"; x in ("e2m1", y); a.staged.name != "float32"; op == "tile"'
    assert len(list(name_tests(samples))) == 3
    found = {path: list(name_tests(path.read_text())) for path in ROOT.rglob("*.py")}
    assert len(found) > 100 and not {path: tests for path, tests in found.items() if tests}


MADE_UP = """
import torch, qgemm
codes = torch.tensor([0, 0.25, 0.5, 1, 2, 4, 8, 16])
torch.manual_seed(0)
w = codes[torch.randint(8, (128, 256))] * torch.randn(128, 256).sign()
w[:, ::32], a = 16, torch.randint(-3, 4, (16, 256)).bfloat16()
b, b_scale = qgemm.quantize(w.T, "mx", "e3m0", axis=0)
spec = qgemm.Spec(b_dtype="e3m0", b_scale="mx", out_dtype=torch.float32)
tensors = {"a": a, "b": b, "b_scale": b_scale}
assert b.shape == (128, 128) and torch.equal(qgemm.reference(spec, tensors), a.float() @ w.T)
for target in ("h100", "b200", "rtx5090"):
    plan = qgemm.plan(spec, tensors, target=target)
    assert "widener" in [role.name for role in plan.roles] and "b: e3m0" in plan.explain()
    assert qgemm.Plan.from_json(plan.to_json()) == plan
"""


def test_a_new_format_is_one_entry(tmp_path):
    elements = shutil.copytree(ROOT, tmp_path / "qgemm") / "frontend/formats/elements.py"
    entry = '_ENTRIES = (Minifloat("e3m0", 4, 3, 0, largest=16.0),'
    elements.write_text(elements.read_text().replace("_ENTRIES = (", entry))
    subprocess.run([sys.executable, "-c", MADE_UP], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "look_up", [element_named, scale_kind, dtypes.kind_of, lambda x: Storage("a", x).element_bytes]
)
def test_an_unknown_name_raises(look_up):
    with pytest.raises(KeyError, match="int3"):
        look_up("int3")


def test_a_record_pickles_as_itself_and_prints_as_its_name():
    for record in (*ELEMENTS.values(), *SCALE_KINDS.values(), UNSCALED):
        assert pickle.loads(pickle.dumps(record)) is record and repr(record) == record.name


@pytest.mark.parametrize(
    ("a", "b", "arch", "swap_ab", "decode_at", "scale_at"),
    [
        (("e2m1", "mx"), ("e2m1", "mx"), "sm100", False, "tensor core", "tensor core"),
        (("e2m1", "mx"), ("e2m1", "nvfp4"), "sm120", False, "shared memory", "shared memory"),
        (("bfloat16", None), ("e2m1", "mx"), "sm90", False, "shared memory", "shared memory"),
        (("bfloat16", None), ("e2m1", "mx"), "sm90", True, "registers", "registers"),
        (("bfloat16", None), ("e2m3", "mx"), "sm90", True, "shared memory", "shared memory"),
        (("float16", None), ("int8", "channel"), "sm90", True, "registers", "epilogue"),
        (("int8", None), ("int8", "128x128"), "sm90", False, "tensor core", "promotion"),
        (("float32", None), ("float32", None), "sm90", True, "tensor core", None),
    ],
)
def test_where_b_is_decoded_and_scaled(a, b, arch, swap_ab, decode_at, scale_at):
    a, b = (Operand(n, ELEMENTS[e], scale_kind(s), False) for n, (e, s) in (("a", a), ("b", b)))
    arithmetic = lower(a, b, arch)
    lowered = (arithmetic.swapped if swap_ab else arithmetic).b
    assert (lowered.decode_at, lowered.scale_at) == (decode_at, scale_at)
