"""Runs the DSL's compiler. This is the only way from the rest of qgemm into the DSL."""

import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from qgemm.frontend.storage import Storage
from qgemm.planner.config.kernel import KernelConfig

_ENTRY = "qgemm_launch"
_lock = threading.RLock()  # the DSL is not thread-safe


class Binary(NamedTuple):
    host_object: bytes  # the launcher, with the cubin inside
    ptx: bytes
    cubin: bytes


class PassRecipe(NamedTuple):
    arch: str
    chip: str
    name: str
    storages: tuple[Storage, ...]
    option: Hashable


Recipe = KernelConfig | PassRecipe


def _traceable(recipe: Recipe) -> tuple[Any, tuple[Any, ...]]:
    """What to compile, and arguments of the types that it takes."""
    if isinstance(recipe, PassRecipe):
        from qgemm.backends.common.passes.append import Append
        from qgemm.backends.common.passes.combine import Combine
        from qgemm.backends.common.passes.quantize import Dequantize, Quantize
        from qgemm.backends.common.passes.route import Route
        from qgemm.backends.common.passes.tile_scales import TileScales
        from qgemm.backends.common.passes.transpose import Transpose

        kinds = Append, Combine, Quantize, Dequantize, Route, TileScales, Transpose
        passes = {kind.__name__.lower(): kind for kind in kinds}
        kernel = passes[recipe.name](recipe.storages, recipe.option)
        return kernel, kernel.samples()
    from qgemm.backends.common.arguments import Arguments

    return import_module(f"qgemm.backends.{recipe.arch}.kernel").build(recipe), Arguments.samples(
        recipe
    )


def cuda_build() -> tuple[int, int]:
    """The CUDA version of the build that the DSL loads, which it picks to suit the driver."""
    with _lock:
        from cutlass import CUDA_VERSION

    return CUDA_VERSION.major, CUDA_VERSION.minor


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Named by its descriptor, since the DSL pastes paths into option strings without escaping."""
    with tempfile.TemporaryDirectory(prefix="qgemm-") as name:
        descriptor = os.open(name, os.O_RDONLY)
        try:
            yield Path(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)


def options_for(recipe: Recipe) -> list[str]:
    from cutlass import __version__

    options = ["--enable-tvm-ffi", "--gpu-arch", recipe.chip]
    if not __version__.startswith("4.8."):  # the kernels are written for 4.8's signed // and %
        options.append("--divmod-semantics=legacy")
    return options


def compile_recipe(recipe: Recipe) -> Binary:
    with _lock, _scratch_folder() as folder:
        from cutlass import cute

        options = [*options_for(recipe), "--keep-ptx", "--keep-cubin", "--dump-dir", str(folder)]
        function, samples = _traceable(recipe)
        stream = cute.runtime.make_fake_stream()
        # Beside a GPU the DSL would also build a JIT engine, compiling the launcher twice more.
        compiled = cute.compile(
            function, *samples, stream, options=" ".join(options), no_jit_engine=True
        )
        compiled.export_to_c(str(folder / "host.o"), _ENTRY)
        files = (next(folder.glob(f"*.{suffix}")) for suffix in ("o", "ptx", "cubin"))
        return Binary(*(file.read_bytes() for file in files))


def load(binary: Binary) -> Callable[..., None]:
    """The launcher: `launch(values, table, stream)`."""
    with _lock, _scratch_folder() as folder:
        from cutlass import cute

        file = folder / "host.o"
        file.write_bytes(binary.host_object)
        return cute.runtime.load_module(str(file), enable_tvm_ffi=True)[_ENTRY]
