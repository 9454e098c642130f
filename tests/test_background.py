"""Compiling in the background, with real processes."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

import qgemm
from qgemm import environment

PRELUDE = """
import os, sys, time, torch, qgemm
from qgemm.runtime import background, cache
from qgemm.runtime.files import lock_of

x = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
kernels = [
    qgemm.plan(qgemm.Spec(), {"a": x, "b": x}, tile=(64, 64), stages=stages).config
    for stages in range(2, 8)
]

def until(condition):
    while not condition():
        time.sleep(0.01)

def under_way(kernel):
    until(lock_of(cache.entry_path(kernel)).exists)

def pause():
    print(flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def start(tmp_path):
    users = []

    def start(script, jobs=1, log=False):
        (tmp_path / "tmp").mkdir(exist_ok=True)
        variables = {"QGEMM_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path / "tmp")}
        variables |= {"QGEMM_COMPILE_JOBS": str(jobs), "QGEMM_LOG": str(int(log))}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", PRELUDE + script]
        users.append(subprocess.Popen(command, env=os.environ | variables, text=True, **pipes))
        return users[-1]

    yield start
    for user in users:
        user.kill()
        user.wait()


def helpers(cache_directory):
    """The servers and workers of this test: the parent and the niceness of each."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            ours = b"compile_server.py" in (folder / "cmdline").read_bytes()
            if ours and f"={cache_directory}\0".encode() in (folder / "environ").read_bytes():
                status = (folder / "stat").read_text().rpartition(")")[2].split()
                found[int(folder.name)] = int(status[1]), int(status[16])
        except OSError:
            continue
    return found


def soon(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def compilations(log):
    return [line.rpartition(":")[0] for line in log.splitlines() if "qgemm: compile " in line]


@pytest.mark.parametrize(("cores", "jobs"), [(1, 1), (2, 1), (8, 6), (192, 12)])
def test_it_leaves_some_cores_to_the_user(monkeypatch, cores, jobs):
    monkeypatch.delenv("QGEMM_COMPILE_JOBS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert environment.compile_jobs() == jobs


def test_a_call_waits_for_its_kernel_and_not_for_the_queue(start, tmp_path):
    user = start("""
own, real = [], cache.compiler.compile_recipe
cache.compiler.compile_recipe = lambda recipe: own.append(recipe) or real(recipe)
for kernel in kernels:
    background.compile_later(kernel, 1 + (kernel is not kernels[1]))
under_way(kernels[1])
assert not any(map(cache.is_saved, kernels))
cache.binary_for(kernels[1]), cache.binary_for(kernels[-1])
assert own == kernels[-1:] and not cache.is_saved(kernels[-2])
""")
    assert user.communicate(timeout=200) == ("", "")
    assert user.returncode == 0
    soon(lambda: not helpers(tmp_path), 3)


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "empty cache"])
def test_a_server_that_has_to_run_also_plans(start, is_running):
    """This process then searches for nothing, and finds the kernel of each token count."""
    user = start(f"""
from qgemm.frontend.call import check_call
from qgemm.planner import portfolio
from qgemm.planner.target import TARGETS
from qgemm.runtime import ahead, portfolios

def call(m):
    tensors = dict(a=x.new_empty(m, 2048), b=x.new_empty(1024, 2048).mT)
    return check_call(qgemm.Spec(epilogue=qgemm.epilogues.swiglu), tensors)

gpu, portfolio._search = TARGETS["h100"], None
if {is_running}:
    cache.binary_for(kernels[0]), background.compile_later(kernels[1])
for m in (8, 4096):
    ahead._expect(gpu, background.NEEDED, call(m), None)
until(lambda: len(list(cache.entries())) == {2 + 2 * is_running})
problems = [portfolios.shared_problem(call(m), gpu)[0] for m in (8, 4096)]
assert all(cache.holds(portfolios.shared_plan(each, gpu).config) for each in problems)
""")
    assert user.communicate(timeout=200) == ("", "")
    assert user.returncode == 0


def test_a_planning_job_outlasts_its_portfolio(start):
    """Another process may save that while the job waits for a server."""
    user = start("""
from qgemm.planner import portfolio, search
from qgemm.runtime import portfolios

plan = qgemm.plan(qgemm.Spec(), {"a": x, "b": x})
key = portfolio.portfolio_key(plan.problem, plan.target, plan.pins)
portfolio.known_portfolios.clear()
portfolios.share(key)
background.plan_later(key, search.workload(plan.problem), background.NEEDED)
until(lambda: cache.is_saved(plan.config) or not background.is_compiling())
assert cache.is_saved(plan.config)
""")
    assert user.communicate(timeout=200) == ("", "")
    assert user.returncode == 0


def test_a_server_searches_while_it_imports_the_dsl(start, tmp_path):
    (tmp_path / "cutlass.py").write_text("import time; time.sleep(600)")
    user = start(f"""
from qgemm.planner import portfolio, search
from qgemm.runtime import portfolios

sys.path.insert(0, {str(tmp_path)!r})
plan = qgemm.plan(qgemm.Spec(), dict(a=x, b=x))
key = portfolio.portfolio_key(plan.problem, plan.target, plan.pins)
background.plan_later(key, search.workload(plan.problem), background.NEEDED)
until(portfolios.portfolio_path(key).exists)
""")
    assert user.communicate(timeout=100) == ("", "")
    assert user.returncode == 0
    soon(lambda: not helpers(tmp_path), 3)


@pytest.mark.parametrize("end", ["kill", "kill at once", "interrupt", "_exit after a fork"])
@pytest.mark.sampled(2)
def test_it_ends_with_its_process(start, tmp_path, end):
    user = start(f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
for kernel in kernels:
    background.compile_later(kernel)
if {end != "kill at once"}:
    under_way(kernels[0])
if {"fork" in end} and not os.fork():
    os.read(0, 1)  # outlives its parent, with a copy of every descriptor
    os._exit(0)
print(flush=True)
time.sleep({1 if "fork" in end else 600})
os._exit(0)
""")
    user.stdout.readline()
    soon(lambda: helpers(tmp_path))
    if end != "kill at once":
        assert all(niceness > os.nice(0) for _, niceness in helpers(tmp_path).values())
    if "fork" not in end:
        user.send_signal(signal.SIGINT if end == "interrupt" else signal.SIGKILL)
    user.wait(30)
    soon(lambda: not helpers(tmp_path), 3)
    assert not list((tmp_path / "tmp").glob("qgemm*"))
    user.stdin.close()


@pytest.mark.sampled(0)
def test_it_idles_away_comes_back_and_lets_a_data_loader_be(start, tmp_path):
    user = start("""
import threading, warnings
warnings.simplefilter("ignore")  # of more workers than cores
background.IDLE_SECONDS = 0.5
for kernel in kernels[:2]:
    background.compile_later(kernel)
    under_way(kernel)
    assert sum(torch.utils.data.DataLoader(range(4), num_workers=2)) == 6
    until(lambda: "qgemm-compile" not in [thread.name for thread in threading.enumerate()])
    assert cache.holds(kernel)
    pause()
""")
    for _ in range(2):
        assert user.stdout.readline() == "\n"
        assert not helpers(tmp_path)
        print(file=user.stdin, flush=True)
    assert user.communicate(timeout=60) == ("", "")


@pytest.mark.sampled(0)
def test_eight_ranks_share_the_bound_and_the_work(start, tmp_path):
    user = start(
        """
ranks = []
for _ in range(8):
    if not (rank := os.fork()):
        for kernel in kernels[:3]:
            background.compile_later(kernel)
        while not all(map(cache.is_saved, kernels[:3])):
            time.sleep(0.5)
        os._exit(0)
    ranks.append(rank)
assert not any(os.waitpid(rank, 0)[1] for rank in ranks)
""",
        jobs=2,
        log=True,
    )
    most, deadline = Counter(), time.monotonic() + 200
    while user.poll() is None and time.monotonic() < deadline:
        found = helpers(tmp_path)
        most |= Counter("worker" if parent in found else "server" for parent, _ in found.values())
        time.sleep(0.1)
    assert user.returncode == 0
    assert 1 <= most["server"] <= 2 and 1 <= most["worker"] <= 2
    assert len(compilations(user.communicate()[1])) == 3


@pytest.mark.sampled(0)
def test_warm_works_beside_the_server_and_without_a_writable_cache(start, tmp_path):
    user = start(
        """
tensors = {"a": x.new_empty(8, 2048), "b": x.new_empty(4096, 2048).mT}
qgemm.warm(qgemm.Spec(), tensors, [8, 4096], target="h100")
os.environ["QGEMM_CACHE_DIR"] = "/dev/null/cache"
qgemm.warm(qgemm.Spec(), tensors, [8], target="h100")
assert cache.holds(qgemm.plan(qgemm.Spec(), tensors).config)
""",
        log=True,
    )
    compiled = compilations(user.communicate(timeout=200)[1])
    assert user.returncode == 0
    assert sorted(Counter(compiled).values()) == [1, 2]


def test_it_can_be_turned_off(start, tmp_path, monkeypatch):
    user = start("background.compile_later(kernels[0]); time.sleep(1); pause()", jobs=0)
    user.stdout.readline()
    assert not helpers(tmp_path)
    monkeypatch.setenv("QGEMM_COMPILE_JOBS", "-1")
    with pytest.raises(qgemm.Error, match="QGEMM_COMPILE_JOBS is '-1'"):
        environment.compile_jobs()
