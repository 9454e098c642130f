"""Compiled kernels, kept on disk and in memory.

An entry is a zip file, whose checksums expose damage, and appears by an atomic rename. Its name
covers the recipe and the code that compiled it, so a stale entry is never found. The cache only
saves time: when it cannot be read or written, the kernel is compiled.
"""

import contextlib
import hashlib
import os
import time
import zipfile
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path

from qgemm.environment import cache_directory, log
from qgemm.planner.blueprint import Blueprint
from qgemm.runtime import compiler
from qgemm.runtime.compiler import Binary, Recipe
from qgemm.runtime.files import replacing, turn

_FOLDER = "kernels-v1"
_TOOLS = ("nvidia-cutlass-dsl", "nvidia-cutlass-dsl-libs-cu13", "apache-tvm-ffi")

_launchers: dict[Recipe, Callable[..., None]] = {}


@cache
def _toolchain() -> bytes:
    digest = hashlib.sha256(os.uname().machine.encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    for tool in _TOOLS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            digest.update(f"{tool} {metadata.version(tool)}".encode())
    return digest.digest()


def entry_path(recipe: Recipe) -> Path:
    key = hashlib.sha256(_toolchain() + repr(recipe).encode()).hexdigest()
    return cache_directory() / _FOLDER / f"{key[:40]}.zip"


def _read(path: Path) -> Binary | None:
    try:
        with zipfile.ZipFile(path) as entry:
            return Binary(*(entry.read(f"{path.stem}/{part}") for part in Binary._fields))
    except Exception:  # damage shows as many kinds of error, and all mean the same
        return None


def _write(path: Path, binary: Binary) -> None:
    try:
        with (
            replacing(path) as draft,
            zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entry,
        ):
            for part, content in binary._asdict().items():
                entry.writestr(f"{path.stem}/{part}", content)
    except OSError as error:
        log(f"could not save a kernel in {path.parent}: {error}")


def binary_for(recipe: Recipe) -> Binary:
    path = entry_path(recipe)
    if found := _read(path):
        return found
    with turn(path):
        if found := _read(path):
            return found
        start = time.perf_counter()
        binary = compiler.compile_recipe(recipe)
        what = recipe.choice if isinstance(recipe, Blueprint) else recipe.name
        log(f"compile {what} for {recipe.arch}: {time.perf_counter() - start:.1f} s")
        _write(path, binary)
        return binary


def launcher_for(recipe: Recipe) -> Callable[..., None]:
    """A graph may replay a kernel at any time, so the one that is handed out is never unloaded."""
    found = _launchers.get(recipe)
    return found or _launchers.setdefault(recipe, compiler.load(binary_for(recipe)))
