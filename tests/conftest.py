import os
import sys
import zlib
from collections import defaultdict
from contextlib import nullcontext

import harness
import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--compile-only",
        action="store_true",
        help="without a GPU, compile the kernels of the GPU tests instead of skipping them",
    )
    parser.addoption(
        "--per-file",
        type=int,
        metavar="N",
        help="run at most N cases of each file, the same ones every time",
    )
    parser.addoption(
        "--all", action="store_true", help="run every case of the tests marked sampled"
    )
    parser.addoption(
        "--backend",
        choices=("sm100", "sm120"),
        help="run the GPU tests through a Blackwell backend, on Hopper: see tests/doubles",
    )


def pytest_configure(config):
    harness.COMPILE_ONLY = config.getoption("--compile-only")
    config.addinivalue_line("markers", "own_backend: a GPU test that --backend skips")
    config.addinivalue_line(
        "markers", "other_pins(accepted=True): under --backend, the nearest will do"
    )
    config.addinivalue_line("markers", "sampled(n): slow, so only n cases run without --all")
    torch.set_num_threads(1)
    os.environ["QGEMM_COMPILE_JOBS"] = "0"  # a server would see no patches, and disturb timing


def _most_cases(config, item):
    sampled = item.get_closest_marker("sampled")
    usual = sampled.args[0] if sampled and not config.getoption("--all") else sys.maxsize
    return config.getoption("--per-file") or usual


def _keep_spread(config, items):
    """By a hash of the id, since the first cases of a function tend to be its plainest."""
    groups, by_file = defaultdict(list), config.getoption("--per-file")
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        if not item.get_closest_marker("skip"):
            groups[item.nodeid.partition("::" if by_file else "[")[0]].append(item)
    dropped = {x for cases in groups.values() for x in cases[_most_cases(config, cases[0]) :]}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("--backend") and item.get_closest_marker("own_backend"):
            item.add_marker(pytest.mark.skip(reason="chooses its own backend"))
        if harness.DEVICE == "cuda":
            continue
        compiles = harness.COMPILE_ONLY and not item.get_closest_marker("runtime")
        if item.get_closest_marker("gpu") and not compiles:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
    _keep_spread(config, items)


def pytest_terminal_summary(terminalreporter):
    changes = dict.fromkeys(
        f"{report.nodeid}: {change}"
        for outcome in ("passed", "failed", "skipped")
        for report in terminalreporter.getreports(outcome)
        for name, change in getattr(report, "user_properties", ())
        if name == "other_pins"
    )
    if changes:
        terminalreporter.section("ran with other pins")
        terminalreporter.line("\n".join(changes))


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """The tests share one cache, which is not the user's."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ.setdefault("QGEMM_CACHE_DIR", str(shared / "kernels"))


@pytest.fixture(scope="session", autouse=True)
def backend(request):
    arch = request.config.getoption("--backend")
    with harness.through(arch) if arch else nullcontext():
        yield


@pytest.fixture(autouse=True)
def running_test(request):
    harness.TEST = request.node


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def contain_gpu_faults(request):
    """A fault breaks the CUDA context for good, so the worker ends and xdist starts another."""
    yield
    if request.node.get_closest_marker("gpu") and harness.DEVICE == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)
            raise
