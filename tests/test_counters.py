"""Who gets which counters, with the driver's answers scripted. tests/gpu has the real ones."""

import ctypes
import itertools
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

from qgemm.runtime import counters

OK, FULL = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


@pytest.fixture
def gpu(monkeypatch):
    state = SimpleNamespace(allocated=0, full=False, capture=None, stream_id=7, graphs={}, calls=[])
    events = itertools.count()

    def allocate(nbytes):
        if state.full:
            return FULL, None
        state.allocated += nbytes
        return OK, state.allocated - nbytes

    def retain(graph, watcher, *_):
        state.graphs.setdefault(graph, []).append(watcher)
        return (OK,)

    answers = {
        "cuMemAlloc": allocate,
        "cuStreamGetId": lambda stream: (OK, state.stream_id),
        "cuStreamGetCaptureInfo": lambda stream: (OK, 1, state.capture, state.capture, [], 0),
        "cuUserObjectCreate": lambda pointer, destroy, *_: (OK, (pointer, destroy)),
        "cuGraphRetainUserObject": retain,
        "cuEventCreate": lambda flags: (OK, next(events)),
    }
    for name in ("cuThreadExchangeStreamCaptureMode", "cuDeviceGet", "cuDevicePrimaryCtxRetain"):
        answers[name] = lambda *_: (OK, 0)
    answers["cuCtxSetCurrent"] = lambda _: (OK,)
    for name in ("cuMemsetD32Async", "cuStreamWaitEvent", "cuEventRecord"):
        answers[name] = lambda *given, name=name: state.calls.append((name, *given)) or (OK,)
    for name, answer in answers.items():
        assert hasattr(driver, name)
        monkeypatch.setattr(driver, name, answer)
    monkeypatch.setattr(counters, "is_capturing", lambda: state.capture is not None)
    monkeypatch.setattr(counters, "_pools", {})
    return state


def launch(stream, size=2):
    """The address that the kernel is given."""
    seen = []
    counters.with_counters(lambda values, *_: seen.extend(values), 0, size, 1)([5, 0.5], (), stream)
    assert seen[::2] == [5, 0.5]
    return seen[1]


def destroy(gpu, graph):
    for pointer, destructor in gpu.graphs.pop(graph):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor)(pointer)


def test_a_reused_handle_is_another_stream(gpu):
    first = launch(0x1000)
    assert launch(0x1000) == first
    gpu.stream_id += 1
    assert len({first, launch(0x1000), launch(0)}) == 3


def test_the_per_thread_stream_gives_way_to_the_legacy_one_unless_captured(gpu):
    assert counters.in_place_of_per_thread_stream() == 0
    gpu.capture = 1
    assert counters.in_place_of_per_thread_stream() == 2


def test_dropped_graphs_give_their_blocks_back_and_live_ones_keep_theirs(gpu):
    gpu.capture = 0
    kept = {launch(0x1000), launch(0x2000), launch(0x1000, 5000)}
    allocated = gpu.allocated
    for gpu.capture in range(1, 3000):
        assert launch(0x1000) not in kept
        destroy(gpu, gpu.capture)
    assert len(kept) == 3 and gpu.allocated == allocated


def test_a_capture_is_zeroed_once(gpu):
    gpu.capture = 1
    (address,) = {launch(0x1000, size) for size in (2, 900, 2, 4096)}
    assert gpu.calls == [("cuMemsetD32Async", address, 0, 4096, 0x1000)]


def test_past_the_first_streams_they_take_turns(gpu):
    last_user = {}
    for gpu.stream_id in range(3000):
        gpu.calls.clear()
        stream = 0x1000 + gpu.stream_id
        address = launch(stream)
        if address in last_user:
            done = last_user[address][1]
            assert gpu.calls == [
                ("cuStreamWaitEvent", stream, done, 0),
                ("cuEventRecord", done, stream),
            ]
        last_user[address] = gpu.calls[-1]
    assert gpu.allocated == 2 << 20


def test_torchs_cache_makes_room(gpu, monkeypatch):
    gpu.full = True
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(gpu, "full", False))
    assert launch(0) < gpu.allocated
