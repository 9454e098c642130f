"""Portfolios that processes share through the cache."""

import json

import pytest
from harness import meta

import qgemm
from qgemm import Spec
from qgemm.cli import main
from qgemm.frontend.call import check_call
from qgemm.planner import portfolio
from qgemm.planner.pins import Pins
from qgemm.planner.portfolio import known_portfolios, portfolio_key
from qgemm.planner.target import TARGETS
from qgemm.runtime.portfolios import portfolio_path, recall, share, shared_plan, shared_problem
from qgemm.runtime.problems import choose_problem, ways_to_run
from qgemm.testing.families import families

TENSORS = {"a": meta(300, 1024), "b": meta(768, 1024).mT}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEMM_CACHE_DIR", str(tmp_path))


def saved(plan):
    """The key of its portfolio, which is then in the cache alone, and that portfolio's entries."""
    key = portfolio_key(plan.problem, plan.target, Pins())
    known_portfolios.pop(key, None)
    share(key)
    return key, known_portfolios.pop(key).entries


@pytest.mark.parametrize("target", ["h100", "b200", "rtx5090"])
@pytest.mark.parametrize(
    "name",
    ["decode/bf16", "mode/ragged-k", "mode/scatter", "epilogue/entropy", "prologue/int4"],
)
@pytest.mark.sampled(5)
def test_a_recalled_portfolio_is_the_same_and_takes_no_search(name, target, monkeypatch):
    (family,) = families(target, [name])
    plan = family.plan
    key, entries = saved(plan)
    monkeypatch.setattr(portfolio, "_search", lambda *_: pytest.fail("it searched"))
    assert shared_plan(plan.problem, plan.target) == plan
    assert known_portfolios[key].entries == entries


def test_every_way_to_run_a_product_shares_its_portfolio():
    call, gpu = check_call(Spec(epilogue=qgemm.epilogues.softmax), TENSORS), TARGETS["h100"]
    ways = ways_to_run(call, gpu, Pins())
    known_portfolios.clear()
    chosen = shared_problem(call, gpu)
    assert len(ways) == 2 and chosen == choose_problem(call, gpu, Pins())
    assert all(portfolio_path(portfolio_key(x, gpu, Pins())).exists() for x, _ in ways)


def without_a_kernel(text):
    stored = json.loads(text)
    return json.dumps(stored | {"decisions": stored["decisions"][1:]})


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda _: "[]", without_a_kernel])
def test_a_damaged_file_changes_no_plan_and_is_mended(damage):
    key, entries = saved(qgemm.plan(Spec(), TENSORS))
    path = portfolio_path(key)
    whole = path.read_text()
    path.write_text(damage(whole))
    assert not recall(key)
    share(key)
    assert known_portfolios[key].entries == entries and path.read_text() == whole


def test_a_cache_that_cannot_be_written_only_costs_the_search(monkeypatch):
    monkeypatch.setenv("QGEMM_CACHE_DIR", "/dev/null/cache")
    key, entries = saved(qgemm.plan(Spec(), TENSORS))
    assert entries and not recall(key)


def test_a_dry_run_writes_nothing(tmp_path):
    known_portfolios.clear()
    qgemm.plan(Spec(), TENSORS)
    assert not list(tmp_path.iterdir())


def test_clearing_the_cache_removes_them():
    path = portfolio_path(saved(qgemm.plan(Spec(), TENSORS))[0])
    stale = path.with_name("0-0.json")
    stale.write_text("{}")
    main(["cache", "clear", "--stale"])
    assert path.exists() and not stale.exists()
    main(["cache", "clear"])
    assert not list(path.parent.iterdir())
