"""What each release stored still opens, and means what it meant. See docs/compatibility.md."""

import json
import lzma
import pickle
from functools import cache
from pathlib import Path

import pytest
import torch
from golden import cases
from harness import DEVICE, as_tuple
from training import assert_near, launches

import qgemm
from qgemm import Plan
from qgemm.planner.plan import adapt

GOLDEN = Path(__file__).with_name("golden")
RELEASES = [GOLDEN / version for version in ("0.1.0", "0.2.0")]
planned, layers, pickled = map(cache, (cases.plans, cases.modules, cases.pickled))


def each(names_in):
    """Runs a test for every release, and every name that `names_in` finds in its folder."""
    found = {release: list(names_in(release)) for release in RELEASES}
    assert all(found.values())
    pairs = [pytest.param(r, name, id=f"{r.name}-{name}") for r in found for name in found[r]]
    return pytest.mark.parametrize(("release", "name"), pairs)


@cache
def plan_texts(release):
    names, texts = ((release / f"plans.{x}").read_text().splitlines() for x in ("txt", "jsonl"))
    return dict(zip(names, texts, strict=True))


def assert_same(actual, expected):
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if not got.is_meta:
            slack = {2: 1e-2, 4: 1e-5}.get(got.element_size(), 0)  # hosts sum in different orders
            wanted = wanted.double()
            torch.testing.assert_close(got.double(), wanted, rtol=slack, atol=slack)


def assert_serves(plan, spec, tensors):
    """Both the spec that the user wrote, and the plan's own copy of it."""

    def fresh():
        return tensors | ({"out": tensors["out"].clone()} if "out" in tensors else {})

    expected = qgemm.matmul(spec, fresh())
    for each_spec in (spec, plan.problem.spec):
        assert_same(qgemm.matmul(each_spec, fresh(), plan=plan), expected)


@each(plan_texts)
def test_a_plan_keeps_its_decisions_and_serves_its_product(release, name):
    text, (spec, tensors, target, _) = plan_texts(release)[name], planned()[name]
    plan, stored = Plan.from_json(text), json.loads(text)
    for key, value in cases.decisions(plan).items():
        assert (list(value) if isinstance(value, tuple) else value) == stored[key], key
    assert_serves(plan, spec, tensors)
    assert Plan.from_json(plan.to_json()) == plan
    again = qgemm.plan(spec, tensors, target, **plan.decisions)
    assert again.tiling == plan.tiling
    assert adapt(plan, again.problem).config == plan.config  # so that call runs the stored kernel


@pytest.mark.parametrize("name", ["rotary/h100", "nvfp4/b300", "swiglu/rtx5090"])
def test_a_plan_of_each_architecture_compiles(name):
    plan = Plan.from_json(plan_texts(RELEASES[0])[name])
    assert qgemm.compile(plan).resources.smem_bytes == plan.smem_bytes
    assert "Predicted time" in plan.explain()


@each(plan_texts)
def test_a_tuned_product_is_found_and_gets_its_pins(release, name, monkeypatch):
    monkeypatch.setenv("QGEMM_TUNING_FILE", str(release / "tuning.json"))
    plan = qgemm.plan(*planned()[name][:3])
    entries = json.loads((release / "tuning.json").read_text())["entries"]
    assert plan.swizzle == 37
    pins = {pin: x for pin, x in plan.decisions.items() if pin != "tiled_scales"}  # in the digest
    assert json.loads(json.dumps(pins)) in [entry["pins"] for entry in entries]


@each(lambda release: torch.load(release / "module_results.pt"))
def test_a_module_opens_whole_and_from_its_state(release, name):
    make, inputs = layers()[name]
    whole, loaded = torch.load(release / "modules.pt", weights_only=False)[name], make()
    loaded.load_state_dict(torch.load(release / "state_dicts.pt")[name])
    assert repr(whole) == repr(loaded)
    for module in (whole, loaded, pickle.loads(pickle.dumps(whole))):
        result = module(*inputs)
        gradients = torch.autograd.grad(result.sum(), list(module.parameters()))
        stored = torch.load(release / "module_results.pt")[name]
        assert_same(result, stored[0])
        if "fp8" in name:  # the operands of a weight's gradient were rounded in other ways
            assert_near(dict(enumerate(gradients)), dict(enumerate(stored[1:])), 0.05)
        else:
            assert_same(gradients, stored[1:])


@each(
    lambda release: [x for x in torch.load(release / "program_results.pt") if "torch-only" not in x]
)
def test_an_exported_program_runs(release, name):
    control = "torch-only-mx" if name == "mx" else "torch-only"  # torch 2.11 cannot read e8m0
    try:
        torch.export.load(release / "programs" / f"{control}.pt2")
    except Exception as error:
        pytest.skip(f"torch {torch.__version__} cannot read even {control}.pt2: {error}")
    inputs, expected = torch.load(release / "program_results.pt")[name]
    with torch.no_grad():
        actual = torch.export.load(release / "programs" / f"{name}.pt2").module()(*inputs)
    assert_same(actual, expected)


@each(lambda release: sorted(path.stem for path in release.glob("pickles/*.pickle")))
def test_a_pickle_opens(release, name):
    value = pickle.loads((release / "pickles" / f"{name}.pickle").read_bytes())
    today = pickled()[name]
    assert type(value) is type(today)
    if name == "routing":
        assert_same(value, today)
        assert_same(*(qgemm.combine(cases.wave(10, 8), routing) for routing in (value, today)))
    elif isinstance(value, Plan):
        product = "reductions" if name == "plan" else "quantize-columns"
        assert_serves(value, *cases.products()[product])
        assert Plan.from_json(value.to_json()) == value and value.pins == today.pins
    else:
        assert value == today and hash(value) == hash(today) and vars(value) == vars(today)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_an_accelerated_model_opens_and_stays_fused(family):
    transformers = pytest.importorskip("transformers")
    from tiny_models import logits

    stored = pickle.loads(lzma.decompress((GOLDEN / "0.2.0/models.pickle.xz").read_bytes()))[family]
    try:
        logits(pickle.loads(stored["stock"]).to(DEVICE))
    except Exception as error:
        pytest.skip(f"transformers {transformers.__version__} cannot run a stock pickle: {error}")
    with launches() as calls:
        found = logits(pickle.loads(stored["ours"]).to(DEVICE))
    assert_near({"logits": found["logits"].cpu()}, stored["logits"], 0.02)
    assert any("residual" in call.epilogue.name for call in calls)
