"""The schemas: what they name, how they grow, and what they refuse."""

import copy
import dataclasses
import json
import pickle
import pickletools
import sys
from pathlib import Path

import pytest
from golden import cases

import qgemm
from qgemm import Plan, PlanError, Spec, SpecError
from qgemm.cli import main
from qgemm.frontend.ir import program as ir
from qgemm.runtime import prebuild
from qgemm.serialization import bench, operator, pickles, problem, schema, spec, tuning
from qgemm.serialization import plan as plans

RELEASE = Path(__file__).with_name("golden") / "0.1.0"
TEXTS = (RELEASE / "plans.jsonl").read_text().splitlines()


@pytest.fixture(scope="module")
def plan():
    return qgemm.plan(*cases.products()["reductions"], split_k=2)


def test_every_field_has_a_key(plan):
    """A new field needs a `Later` key, or else it would be lost without a word."""
    copied = Plan.from_json(next(text for text in TEXTS if '"reason"' in text)).problem
    traced = plan.problem.spec.epilogue
    for value, named in (
        (plan.problem.spec, spec.SPEC),
        (traced, spec.EPILOGUE),
        (traced.program, spec.PROGRAM),
        (traced.program.nodes[0], spec.NODE),
        (traced.program.outputs[0], spec.OUTPUT.keys() - {"scale_layout"}),  # its quantizer's
        (copied, problem.PROBLEM),
        (copied.desc.storages[0], problem.STORAGE),
        (copied.copies[0], problem.COPY),
        (plan.pins, plans.PINS + plans.LATER_PINS),
    ):
        fields = [field for field in dataclasses.fields(value) if field.compare]
        assert len(fields) == len(named), type(value)


def test_a_plan_is_written_as_the_release_wrote_it():
    for text in TEXTS:
        old, new = json.loads(text), json.loads(Plan.from_json(text).to_json())
        assert old.keys() <= new.keys() and old["estimate"].keys() <= new["estimate"].keys()
        for key in ("version", "splits", "pins", "problem"):
            assert new[key] == old[key], key
        assert old["target"].items() <= new["target"].items()
        assert old["estimate"]["parts"] == new["estimate"]["parts"]


def test_a_plan_needs_none_of_its_reports(plan):
    document = json.loads(plan.to_json())
    document = {key: document[key] for key in ("format", "version", *plans.PLAN)}
    document["estimate"] = {key: document["estimate"][key] for key in ("swizzle", "parts")}
    del document["problem"]["form"]["program"]
    assert Plan.from_json(json.dumps(document)) == plan


@pytest.mark.sampled(0)
def test_every_kind_of_plan_comes_back_equal():
    for name, (product, tensors, target, pins) in cases.plans().items():
        made = qgemm.plan(product, tensors, target, **pins)
        assert Plan.from_json(made.to_json()) == made, name


def test_stored_decisions_outrank_the_cost_model():
    document = json.loads(qgemm.plan(*cases.large(256, 256, 65536)).to_json())
    document["estimate"] |= {"swizzle": 7, "parts": 3}
    stored = Plan.from_json(json.dumps(document))
    assert (stored.swizzle, stored.split_k) == (7, 3)


def test_the_digest_does_not_follow_the_printer(plan, monkeypatch):
    before = tuning.digest(plan.problem)
    monkeypatch.setattr(ir.Program, "__str__", lambda self: "reworded")
    assert tuning.digest(plan.problem) == before


def test_a_later_field_of_the_spec_changes_nothing_until_it_is_used(plan, monkeypatch):
    text, digest = plan.to_json(), tuning.digest(plan.problem)
    monkeypatch.setitem(spec.SPEC, "later", schema.Later(int, 0))
    monkeypatch.setattr(Spec, "later", 0, raising=False)
    assert (plan.to_json(), tuning.digest(plan.problem)) == (text, digest)
    assert schema.conform(json.loads(text), plans.PLAN)["problem"]["spec"]["later"] == 0

    monkeypatch.setattr(Spec, "later", 1)
    text = plan.to_json()
    assert tuning.digest(plan.problem) != digest
    monkeypatch.undo()
    with pytest.raises(PlanError, match=r"problem\.spec\.later is unknown; a later qgemm"):
        Plan.from_json(text)


def test_a_pickled_spec_gains_later_fields_and_refuses_unknown_ones():
    older = object.__new__(Spec)
    older.__setstate__({"varlen": "m"})
    assert vars(older) == vars(Spec(varlen="m"))
    with pytest.raises(SpecError, match="has later, which needs a later qgemm"):
        object.__new__(Spec).__setstate__({"later": True})


def test_pickles_name_no_internal_class(plan):
    values = plan, plan.problem.spec
    data = pickle.dumps(values, protocol=2)
    assert {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"} == {
        "qgemm.serialization.pickles load_plan",
        "qgemm.serialization.pickles load_epilogue",
        "qgemm.frontend.spec Spec",
    }
    assert pickle.loads(data) == values == copy.deepcopy(values)


@pytest.mark.parametrize("name", ["plan", "used-plan", "plan-spec"])
def test_released_pickles_open_once_every_class_has_moved(name, monkeypatch):
    data = (RELEASE / "pickles" / f"{name}.pickle").read_bytes()
    expected = pickle.loads(data)
    for path in pickles.RELEASED_NAMES:
        monkeypatch.setitem(sys.modules, path, None)  # importing it now fails
    pickles.keep_released_names()
    assert pickle.loads(data) == expected


def test_the_operator_text_has_a_version(plan):
    text = operator.to_text(plan.problem.spec, plan.to_json())
    document = json.loads(text)
    assert (document.pop("format"), document.pop("version")) == ("qgemm.operator", 1)
    for each in (text, json.dumps(document)):
        assert operator.from_text(each) == (plan.problem.spec, plan)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":2', "version is 2, and this qgemm reads up to 1"),
        ('"plan":null}', "", "Expecting"),
        ('"op":"add"', '"op":"plus"', "op is 'plus', where it needs one of"),
        ('"reduction":"max"', '"reduction":"topk"', "reduction is 'topk'"),
        ('"inputs":[]', '"inputs":[5]', "lacks a node that it reads"),
        ('"gather":false', '"gather":false,"gather":true', "'gather' appears twice"),
        ('"varlen":null', '"varlen":"n"', "varlen is 'n'"),
    ],
)
def test_damaged_operator_text_is_refused(plan, old, new, cause):
    with pytest.raises(SpecError, match=f"not a usable qgemm spec: .*{cause}"):
        operator.from_text(operator.to_text(plan.problem.spec, None).replace(old, new))


def test_a_released_benchmark_opens_and_is_written_alike():
    text = (RELEASE / "bench.json").read_text()
    report = bench.decode(text)
    assert report["cases"][0]["us"] == {"qgemm": 4.0, "torch": 5.0}
    assert bench.encode(report) == text
    with pytest.raises(qgemm.Error, match="version is 2"):
        bench.decode(text.replace('"version": 1', '"version": 2'))


def resaved(text, indent):
    """As jq writes it: with whole floats as integers."""
    whole = json.loads(text, parse_float=lambda x: int(x[:-2]) if x.endswith(".0") else float(x))
    return json.dumps(whole, indent=indent, sort_keys=True) + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("indent", "newline"), [(None, "\n"), (None, "\r\n"), (2, "\r\n")])
def test_files_open_as_editors_save_them(tmp_path, monkeypatch, encoding, indent, newline):
    path, built = tmp_path / "file.json", []
    monkeypatch.setattr(prebuild, "prebuild", lambda wanted, jobs: built.extend(wanted) or {})
    path.write_text("".join(resaved(x, indent) for x in TEXTS[:2]), encoding, newline=newline)
    main(["cache", "build", str(path)])
    assert built == [Plan.from_json(text).config for text in TEXTS[:2]]

    path.write_text(resaved(TEXTS[0], indent), encoding, newline=newline)
    assert Plan.from_json(path.read_bytes()) == Plan.from_json(TEXTS[0])
    if encoding != "utf-16":
        assert Plan.from_json(path.read_text("utf-8")) == Plan.from_json(TEXTS[0])

    clean = (RELEASE / "tuning.json").read_text()
    path.write_text(resaved(clean, indent), encoding, newline=newline)
    assert tuning.encode(tuning.decode(path.read_bytes())) == clean
