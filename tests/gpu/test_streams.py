"""Counters and scratch under streams, threads and graphs that come and go; and the real device."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cuda.bindings import driver
from harness import assert_close, operands

import qgemm
from qgemm import Spec
from qgemm.planner.pins import Pins
from qgemm.planner.plan import make_plan
from qgemm.runtime import device, planning

pytestmark = [pytest.mark.gpu, pytest.mark.runtime]

PINS = {
    "dynamic": {"scheduler": "dynamic", "tile": (128, 128), "max_sms": 32},
    "split": {"split_k": 4, "tile": (128, 128), "max_sms": 32},
}


def prepared(kind, count, size=1024):
    """Functions that each launch a product of their own, and the right results."""
    problems = [operands(size, size, 512) for _ in range(count)]
    plan = qgemm.plan(Spec(), problems[0], **PINS[kind])
    calls = [lambda x=x: qgemm.matmul(Spec(), x, plan=plan) for x in problems]
    results = [call() for call in calls]
    for x, result in zip(problems, results, strict=True):
        assert_close(result, x["a"].double() @ x["b"].double())
    torch.cuda.synchronize()
    return calls, results


@pytest.fixture
def allocated(monkeypatch):
    """The sizes asked of the driver. Free memory would count other processes too."""
    sizes, real = [], driver.cuMemAlloc
    monkeypatch.setattr(driver, "cuMemAlloc", lambda size: sizes.append(size) or real(size))
    return sizes


def captured(call, stream, pool=None):
    """Without the wait and the garbage collection of `torch.cuda.graph`."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool=pool)
        result = call()
        graph.capture_end()
    return graph, result


@pytest.mark.parametrize("kind", PINS)
def test_threads_on_their_default_streams(kind):
    calls, expected = prepared(kind, 2)

    def work(call):
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):
            torch.cuda._sleep(20_000_000)  # so that both queues fill
            results = [call() for _ in range(100)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        repeats = list(pool.map(work, calls))
    for results, right in zip(repeats, expected, strict=True):
        assert all(torch.equal(result, right) for result in results)


def test_streams_that_come_and_go(allocated):
    (call,), (right,) = prepared("dynamic", 1, size=704)
    allocated.clear()
    results = []
    for _ in range(300):
        status, handle = driver.cuStreamCreate(1)  # non-blocking
        assert not status
        with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
            results.append(call())
        driver.cuStreamDestroy(handle)  # its work may still be running
    torch.cuda.synchronize()
    assert all(torch.equal(result, right) for result in results)
    assert sum(allocated) <= 2 << 20


def test_dropped_graphs_leave_nothing_and_live_ones_keep_their_counters(allocated):
    calls, expected = prepared("dynamic", 3)
    stream = torch.cuda.Stream()
    live = [captured(call, stream) for call in calls[:2]]
    anchor, _ = captured(calls[2], stream)  # keeps one pool alive for all that are dropped
    allocated.clear()
    for count in range(1000):
        captured(calls[2], stream, anchor.pool())
        if count % 50 == 0:
            time.sleep(0.02)  # the driver reports a graph's end from another thread
    assert sum(allocated) <= 2 << 20

    live.append(captured(calls[2], stream))
    for _ in range(10):
        for _, result in live:
            result.fill_(torch.nan)
        torch.cuda.synchronize()
        for graph, _ in live:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        eager = calls[0]()
        torch.cuda.synchronize()
        assert torch.equal(eager, expected[0])
        assert all(torch.equal(x, right) for (_, x), right in zip(live, expected, strict=True))


@pytest.mark.own_backend
def test_the_drivers_figures_are_near_the_listed_ones():
    gpu, target = torch.cuda.get_device_properties(0), device.target_of(0)
    described = device.describe_gpu(
        "a card", (gpu.major, gpu.minor), target.sms, gpu.total_memory, device._figures(0)
    )
    assert all(device._figures(0))
    assert vars(described) == pytest.approx(vars(target), rel=0.1)


@pytest.mark.own_backend
def test_a_plan_for_a_larger_card_fits_this_one(monkeypatch):
    tensors, launched, real = operands(2048, 2048, 256), [], planning.Launch
    here = qgemm.plan(Spec(), tensors)
    larger = make_plan(here.problem, replace(here.target, sms=200), Pins(tile=(128, 128)))
    monkeypatch.setattr(planning, "Launch", lambda *x: launched.append(x[0]) or real(*x))
    result = qgemm.matmul(Spec(), tensors, plan=larger)
    assert_close(result, tensors["a"].double() @ tensors["b"].double())
    assert launched[0].clusters * larger.config.cluster_size <= here.target.sms
