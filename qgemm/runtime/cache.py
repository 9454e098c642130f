"""Compiled kernels, kept on disk and in memory.

An entry is a zip file, whose checksums expose damage, and appears by an atomic rename. Its name
covers the recipe, the code that compiled it and the host that it suits, so an entry that is stale
or would not run is never found. The cache only saves time: when it cannot be read or written, the
kernel is compiled.
"""

import contextlib
import hashlib
import os
import re
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

from qgemm.environment import cache_directory, log
from qgemm.planner.config.kernel import KernelConfig
from qgemm.runtime import compiler, device
from qgemm.runtime.compiler import Binary, Recipe
from qgemm.runtime.files import remove_with_lock, replacing, turn

_FOLDER = "kernels-v1"
_TOOLS = ("nvidia-cutlass-dsl", "apache-tvm-ffi")
_CPU_INFO = Path("/proc/cpuinfo")

_launchers: dict[Recipe, Callable[..., None]] = {}
_unsaved: dict[Path, Binary] = {}  # entries that their folder could not take


@cache
def _toolchain() -> bytes:
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for source in sorted([*package.rglob("*.py"), *package.rglob("*.json")]):
        digest.update(source.read_bytes())
    for tool in _TOOLS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            digest.update(f"{tool} {metadata.version(tool)}".encode())
    return digest.digest()


@cache
def _host() -> bytes:
    """DSL 4.8 can compile a tvm-ffi launcher only for the CPU at hand, with all its features."""
    features = re.findall(r"^(?:flags|Features)\s*:(.*)", _CPU_INFO.read_text(), re.MULTILINE)
    return repr((os.uname().machine, sorted(set(features)), compiler.cuda_build())).encode()


def release() -> str:
    return _toolchain().hex()[:16]


def _describe(recipe: Recipe) -> str:
    if not isinstance(recipe, KernelConfig):
        return f"{recipe.name} for {recipe.chip}"
    desc = recipe.desc
    operands = " by ".join(
        x.element.name + f" ({x.scale})" * bool(x.scale) for x in desc.arithmetic.operands
    )
    modes = [f"varlen {desc.varlen}"] * bool(desc.varlen)
    modes += [flag for flag in ("gather", "scatter", "symmetric") if getattr(desc, flag)]
    return f"{recipe.tiling} for {recipe.chip}; {', '.join([operands, *modes])}"


def entry_path(recipe: Recipe) -> Path:
    key = hashlib.sha256(_toolchain() + _host() + repr(recipe).encode()).hexdigest()
    return cache_directory() / _FOLDER / f"{key[:40]}.zip"


def _read(path: Path) -> Binary | None:
    try:
        with zipfile.ZipFile(path) as entry:
            return Binary(*(entry.read(f"{path.stem}/{part}") for part in Binary._fields))
    except Exception:  # damage shows as many kinds of error, and all mean the same
        return _unsaved.get(path)


def holds(recipe: Recipe) -> bool:
    return _read(entry_path(recipe)) is not None


def is_saved(recipe: Recipe) -> bool:
    return entry_path(recipe).is_file()


def is_empty() -> bool:
    return not any((cache_directory() / _FOLDER).glob("*.zip"))


def keep(recipe: Recipe, binary: Binary) -> None:
    path = entry_path(recipe)
    try:
        with (
            replacing(path) as draft,
            zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entry,
        ):
            for part, content in binary._asdict().items():
                entry.writestr(f"{path.stem}/{part}", content)
            entry.comment = f"{release()}\n{_describe(recipe)}".encode()
    except OSError as error:
        _unsaved[path] = binary
        log(f"could not save a kernel in {path.parent}: {error}")


def binary_for(recipe: Recipe) -> Binary:
    path = entry_path(recipe)
    if found := _read(path):
        return found
    with turn(path):
        return _read(path) or _compile(recipe)


def compile_if_free(recipe: Recipe) -> None:
    """Does nothing if another process is at it, or the folder cannot take it."""
    if not holds(recipe):
        with turn(entry_path(recipe), patience=0) as ours:
            if ours and not holds(recipe):
                _compile(recipe)


def _compile(recipe: Recipe) -> Binary:
    start = time.perf_counter()
    binary = compiler.compile_recipe(recipe)
    log(f"compile {_describe(recipe)}: {time.perf_counter() - start:.1f} s")
    keep(recipe, binary)
    return binary


def prepare_to_compile() -> None:
    """Does once what each fork of this process would otherwise do for itself."""
    _toolchain()
    _host()
    for module in ("filelock", "tvm_ffi", "qgemm.backends.common.skeleton"):
        import_module(module)


def launcher_for(recipe: Recipe) -> Callable[..., None]:
    """A graph may replay a kernel at any time, so the one that is handed out is never unloaded."""
    if found := _launchers.get(recipe):
        return found
    if driver := device.driver_version():
        device.check_driver(driver, compiler.cuda_build()[0])
    return _launchers.setdefault(recipe, compiler.load(binary_for(recipe)))


class Entry(NamedTuple):
    path: Path
    nbytes: int
    description: str
    usable: bool  # it was compiled by this qgemm and this DSL, on whichever host


def entries() -> Iterator[Entry]:
    for path in sorted((cache_directory() / _FOLDER).glob("*.zip")):
        try:
            with zipfile.ZipFile(path) as entry:
                built_by, _, description = entry.comment.decode().partition("\n")
        except (OSError, ValueError, zipfile.BadZipFile):
            built_by, description = "", "damaged"
        with contextlib.suppress(FileNotFoundError):  # another process is clearing the cache
            yield Entry(path, path.stat().st_size, description, built_by == release())


def remove(entry: Entry) -> None:
    remove_with_lock(entry.path)
