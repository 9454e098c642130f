import os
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
        "--backend",
        choices=("sm100", "sm120"),
        help="run the GPU tests through a Blackwell backend, on Hopper: see tests/doubles",
    )


def pytest_configure(config):
    harness.COMPILE_ONLY = config.getoption("--compile-only")
    config.addinivalue_line("markers", "own_backend: a GPU test that --backend skips")
    torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("--backend") and item.get_closest_marker("own_backend"):
            item.add_marker(pytest.mark.skip(reason="chooses its own backend"))
        if harness.DEVICE == "cuda":
            continue
        compiles = harness.COMPILE_ONLY and not item.get_closest_marker("runtime")
        if item.get_closest_marker("gpu") and not compiles:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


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
