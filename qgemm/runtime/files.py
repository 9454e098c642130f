"""Writing files that other processes read and write at the same time."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

_WAIT_FOR_PEER_SECONDS, _POLL_SECONDS = 60, 0.01


def lock_of(path: Path) -> Path:
    return Path(f"{path}.lock")


def remove_with_lock(path: Path) -> None:
    for each in (path, lock_of(path)):
        each.unlink(missing_ok=True)


@contextlib.contextmanager
def turn(path: Path, patience: float = _WAIT_FOR_PEER_SECONDS) -> Iterator[bool]:
    """Lets one process work on a file while the others wait. Gives whether it has the lock."""
    from filelock import FileLock  # slow to import, and needed only to write

    with contextlib.ExitStack() as stack:
        locked = False
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(lock_of(path)).acquire(patience, _POLL_SECONDS))
            locked = True
        yield locked


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the file's place at once, so nobody reads half of it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)
