"""The FILE that a verb writes its result to."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import IO

from durafold.log.file.disk import Disk, storage_error

_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_OWN_FILES = "/proc/self/fd"


def is_stream(file: str) -> bool:
    """Whether it is standard output, a pipe or a device, none of which can be replaced."""
    is_special = os.path.exists(file) and not os.path.isfile(file)
    return file == "-" or file.startswith(_DESCRIPTORS) or is_special


def writing(file: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if file == "-":
        return contextlib.nullcontext(sys.stdout.buffer)
    return open(file, "ab") if is_stream(file) else _replacing(file)


def _create(path: str) -> tuple[int, bool]:
    """Without its name where the file system can do that, so that a kill leaves nothing behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_FILES):
        with contextlib.suppress(OSError):
            return os.open(os.path.dirname(path), os.O_TMPFILE | os.O_WRONLY, 0o600), False
    return os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), True


@contextlib.contextmanager
def _replacing(file: str) -> Iterator[IO[bytes]]:
    """An older file stays until this one is whole and durable. Only its user may read it."""
    folder, name = os.path.split(os.path.realpath(file))
    try:
        path = os.path.join(folder, f"{name[:100]}.{os.urandom(6).hex()}.partial")
        descriptor, named = _create(path)
        try:
            with open(descriptor, "wb") as draft:
                yield draft
                draft.flush()
                Disk().sync(descriptor)
                if not named:  # Only with a dir_fd, which is not used, does `link` follow links.
                    os.link(f"{_OWN_FILES}/{descriptor}", path, src_dir_fd=descriptor)
            os.rename(path, os.path.join(folder, name))
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(path)
            raise
        Disk().sync_folder(folder)
    except OSError as error:
        raise storage_error(OSError(error.errno, error.strerror), f"write {file}") from error
