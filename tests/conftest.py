import os

import harness
import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--compile-only",
        action="store_true",
        help="without a GPU, compile the kernels of the GPU tests instead of skipping them",
    )


def pytest_configure(config):
    harness.COMPILE_ONLY = config.getoption("--compile-only")
    torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    if harness.DEVICE == "cuda":
        return
    for item in items:
        compiles = harness.COMPILE_ONLY and not item.get_closest_marker("runtime")
        if item.get_closest_marker("gpu") and not compiles:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """The tests share one cache, which is not the user's."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ.setdefault("QGEMM_CACHE_DIR", str(shared / "kernels"))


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
