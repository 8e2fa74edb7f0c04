"""Writes files so that a reader sees all of one or nothing, and locks them between processes."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = r"\.[0-9a-f]{16}\.part"
_POLL_SECONDS = 0.01


def write_atomically(
    path: Path,
    data: bytes,
    *,
    scratch: Path | None = None,
    mode: int | None = None,
    replace: bool = True,
) -> None:
    """Writes in `scratch`, or beside `path`, and then moves the file into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = (scratch or path.parent) / f"{path.name}.{secrets.token_hex(8)}.part"
    try:
        with _naming(path):
            partial.write_bytes(data)
            if mode is not None:
                set_mode(partial, mode)
            try:
                (os.replace if replace else _create)(partial, path)
            except FileNotFoundError as error:  # some network mounts say so of every rename
                raise OSError(error.errno, f"renaming into place gave: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_through(path: Path, data: bytes) -> None:
    """For a path that a user gave: a link, pipe or device stays one, and a file keeps its mode."""
    target = Path(os.path.realpath(path))
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return write_atomically(target, data)
    if stat.S_ISREG(mode) and target.exists():  # /dev/fd/N may lead to a file with no name
        return write_atomically(target, data, mode=stat.S_IMODE(mode))
    with _naming(path), path.open("wb") as file:
        file.write(data)
    return None


def set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # some mounts have no modes
        path.chmod(mode)


@contextmanager
def locked(path: Path, seconds: float, mode: int | None = None) -> Iterator[bool]:
    """Holds the lock file `path`, against threads and processes. Gives whether it got the lock.

    It goes on without one after `seconds`, and at once where the file system has no locks. The
    file is made with `mode`, by default that of its folder, so that other users can take it too.
    """
    from filelock import FileLock  # slow to import, and most starts need no lock

    held = None
    with suppress(OSError):  # a timeout is one too
        mode = path.parent.stat().st_mode & 0o666 if mode is None else mode
        # Deleting a lock file gives stale handles on NFS, and lets two holders in at once.
        lock = FileLock(path, mode=mode, preserve_lock_file=True)
        lock.acquire(seconds, _POLL_SECONDS)
        held = lock
    try:
        yield held is not None
    finally:
        if held is not None:
            with suppress(OSError):
                held.release()


def _create(partial: Path, path: Path) -> None:
    """A hard link is the one portable way to name a whole file only if the name is free."""
    try:
        os.link(partial, path)
    except FileExistsError:
        raise
    except OSError:  # no hard links here, so only the caller's lock keeps a rival out
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        partial.replace(path)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write names no file, and a failed move names the partial one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
