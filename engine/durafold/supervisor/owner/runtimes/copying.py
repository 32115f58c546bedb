"""Puts a copy of the installed runtime into a data folder.

Every `up` checks the copy, and makes it again if a file is missing or the machine has rebooted. On
the same file system dependencies are hard links, and their digest comes from the installer's
`RECORD`. Installers replace files, which leaves the copy alone, but an edit in place changes it and
replaces no owner. durafold's own files and editable dependencies are read and copied.
"""

import contextlib
import errno
import os
import struct
import sys
from collections.abc import Iterator
from importlib.util import MAGIC_NUMBER, cache_from_source

from durafold import StorageError
from durafold.os import files as plain
from durafold.os.processes import identity
from durafold.supervisor.owner.runtimes import copies
from durafold.supervisor.owner.runtimes.files import File, Survey


@contextlib.contextmanager
def installed(data_dir: str, survey: Survey) -> Iterator[None]:
    """The copy is there, whole, and is not pruned before the block ends."""
    path = os.path.join(data_dir, copies.folder(survey.digest))
    with contextlib.ExitStack() as stack:
        try:
            while (held := _hold_if_sound(path, survey) or _make(path, survey)) is None:
                pass
            stack.callback(os.close, held)
        except OSError as error:
            subject = f"{error.filename}: " if error.errno == errno.ENOENT else ""
            raise StorageError(
                f"durafold can't be copied to {path}: {subject}{error.strerror}"
            ) from None
        origin = [os.path.abspath(entry) for entry in sys.path]
        with contextlib.suppress(OSError):
            if plain.read_json(f"{path}/{copies.ORIGIN}") != origin:
                plain.write_json(f"{path}/{copies.ORIGIN}", origin)
        yield


def _boot() -> str:
    return identity.realm("/").partition("/")[0]


def _is_sound(path: str, survey: Survey) -> bool:
    """Nothing is synced, so a copy from before a reboot may have lost any part to a power cut."""
    return plain.read_json(f"{path}/{copies.STAMP}") == _boot() and all(
        os.access(f"{path}/{file.name}", os.F_OK) or not os.access(file.source, os.F_OK)
        for file in survey.files
    )


def _hold_if_sound(path: str, survey: Survey) -> int | None:
    held = copies.hold(path)
    if held is None or _is_sound(path, survey):
        return held
    try:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(held), os.stat(path)):
                os.rename(path, copies.scratch_name(path))
    finally:
        os.close(held)
    return None


def _make(path: str, survey: Survey) -> int | None:
    """None if another process got in the way."""
    plain.make_folders(draft := copies.scratch_name(path))
    if (held := copies.hold(draft)) is None:
        return None
    try:
        _fill(draft, survey.files)
        plain.write_json(f"{draft}/{copies.VERSION}", survey.version)
        plain.write_json(f"{draft}/{copies.STAMP}", _boot())
        os.rename(draft, path)
    except OSError as error:
        os.close(held)
        copies.prune(draft)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return None
    return held


def _fill(root: str, files: list[File]) -> None:
    folders = {os.path.dirname(file.name) for file in files}
    caches = {os.path.dirname(_bytecode(file.name)) for file in files if file.name.endswith(".py")}
    for folder in sorted(folders | caches):
        plain.make_folders(f"{root}/{folder}")
    for file in files:
        if file.content is None:
            with contextlib.suppress(FileNotFoundError):  # Images are often stripped of some.
                _link(file.source, f"{root}/{file.name}")
        else:
            _write(f"{root}/{file.name}", file.content, file.modified_ns)
        if file.name.endswith(".py"):
            with contextlib.suppress(OSError):  # Then the copy compiles it, once.
                _link(_cached(file), f"{root}/{_bytecode(file.name)}")


def _bytecode(name: str) -> str:
    folder, base = os.path.split(name)
    return os.path.join(folder, "__pycache__", f"{base[:-3]}.{sys.implementation.cache_tag}.pyc")


def _cached(file: File) -> str:
    """Only copies import the owner's modules, so nothing else would compile them where they are."""
    cached = cache_from_source(file.source, optimization="")
    if file.content is None or sys.dont_write_bytecode:
        return cached
    seconds = file.modified_ns // 10**9 & 0xFFFFFFFF
    with contextlib.suppress(FileNotFoundError), open(cached, "rb", buffering=0) as present:
        if present.read(16) == MAGIC_NUMBER + struct.pack("<III", 0, seconds, len(file.content)):
            return cached
    if os.access(os.path.dirname(file.source), os.W_OK):
        import py_compile

        py_compile.compile(file.source, cached, optimize=0, quiet=2)
    return cached


def _link(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source) if os.path.islink(source) else source, target)
    except FileNotFoundError:
        raise
    except OSError:  # It is on another file system, or another user's.
        with open(source, "rb") as file:
            _write(target, file.read(), os.fstat(file.fileno()).st_mtime_ns)


def _write(path: str, content: bytes, modified_ns: int) -> None:
    """Bytecode is valid only for a source with the same time."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
    os.utime(path, ns=(modified_ns, modified_ns))
