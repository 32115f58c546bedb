"""Carries out the jobs that read, write and list files."""

import contextlib
import errno
import fnmatch
import hashlib
import itertools
import math
import os
import weakref
from collections.abc import AsyncIterator, Generator
from typing import Any

import trio
from msgspec.structs import replace
from trio.to_thread import run_sync as in_thread

from durafold import DiskFull, Engine, Error, Receipt, Refused, Send, VersionConflict, WaitTimeout
from durafold.cleanup import hold, release
from durafold.kits.cleanup.model import Disown, cleanup
from durafold.os import workspace as disk
from durafold.supervisor.job import handlers
from durafold.supervisor.job import job as jobs
from durafold.supervisor.job.job import Entry, Job, Result
from durafold.supervisor.job.model import (
    Draft,
    File,
    NoteWritten,
    Write,
    failure_of,
    has_ended,
    workspace,
)
from durafold.supervisor.job.scopes import Place, Scopes, explaining

CAPABILITIES = tuple(it for it in jobs.CAPABILITIES if not it.startswith("process."))
PATIENCE = 60.0
"""For one write that was accepted to end."""

MOST_VISITED = 200_000
MOST_DEPTH = 64
MOST_UNREADABLE = 1000

_PASSED_OVER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_NO_VERSION = 1 << 62


async def recall(engine: Engine, send: Send, command_id: str | None) -> Receipt[Any] | None:
    """The first receipt of `command_id` at that instance, if any. Nothing is ever decided."""
    if command_id is not None:
        with contextlib.suppress(VersionConflict):
            probe = Send(send.machine, send.key, send.command, _NO_VERSION)
            return (await engine.send_all([probe], command_id=command_id))[0]
    return None


async def require_folder(job: Job, place: Place) -> None:
    """A workspace gets its folder with its first file, but a server root's must be there."""
    if not place.scope and not await in_thread(os.path.isdir, place.root):
        raise Refused(
            "scope_unavailable", f"the server root {job.scope.server_root!r} has no folder"
        )


class Files:
    def __init__(self, engine: Engine, scopes: Scopes) -> None:
        self._engine = engine
        self._scopes = scopes
        self._writing: dict[trio.CancelScope, str] = {}
        # Only for fairness, so that writers don't starve a reader. The machine keeps order.
        self._turns = weakref.WeakValueDictionary[str, trio.Lock]()

    async def run(self, job: Job, cause: str) -> Result:
        place = self._scopes.place(job.scope, job.target)
        result = Result(job.id, job.capability, place.target or ".", "done")
        await require_folder(job, place)
        with explaining(place.key):
            if job.capability == "files.list":
                return await in_thread(_list, job, place, result)
            if not place.target:
                raise Refused("not_a_file", "the target is the scope's folder, not a file in it")
            if job.capability == "files.read":
                return await self._read(job, place, result)
            try:
                return await self._write(job, place, result, cause)
            except Refused as refusal:
                if refusal.code != "erased":
                    raise
                raise Refused(
                    "command_id_expired",
                    f"{place.key}: the write with that command_id failed, and why is no longer "
                    "known: use a new one",
                ) from None

    def cancel(self, id: str) -> int:
        """Cancels the writes with that id that are not accepted yet. Returns how many it found."""
        found = [scope for scope, its_id in self._writing.items() if its_id == id]
        for scope in found:
            scope.cancel()
        return len(found)

    def _turn(self, place: Place) -> trio.Lock:
        return self._turns.setdefault(place.key, trio.Lock())

    async def _ended(self, place: Place, write: int | None = None) -> File:
        """The state once that write has ended; by default, once none is under way."""
        try:
            return await self._engine.wait(
                workspace,
                place.key,
                lambda state: has_ended(state, write or state.writes),
                timeout=PATIENCE,
            )
        except WaitTimeout:
            raise Refused(
                "file_busy",
                f"a write to {place.key} has been under way for {PATIENCE:.0f} s, and goes on: "
                "`durafold tail` shows why",
            ) from None

    async def _read(self, job: Job, place: Place, result: Result) -> Result:
        most = jobs.MOST_FILE_BYTES if job.max_bytes is None else job.max_bytes
        async with self._turn(place):
            while True:
                state = await self._ended(place)
                data = (await in_thread(_read, place, most)).data
                if self._engine.state(workspace, place.key) == state:
                    break
        result = replace(result, version=state.version, checksum=_checksum(data), size=len(data))
        try:
            return replace(result, content=data.decode())
        except UnicodeDecodeError:
            return replace(result, data=data)

    async def _write(self, job: Job, place: Place, result: Result, cause: str) -> Result:
        data, receipt = jobs.bytes_to_write(job), None
        probe = Send(workspace, place.key, NoteWritten(0))
        with trio.move_on_after(math.inf if job.timeout is None else job.timeout) as scope:
            self._writing[scope] = job.id
            try:
                async with self._turn(place):
                    receipt = await recall(self._engine, probe, job.command_id)
                    receipt = receipt or await self._offer(job, place, data, cause)
            finally:
                del self._writing[scope]
        # A repeat that was cancelled must not deny what the first one did.
        receipt = receipt or await recall(self._engine, probe, job.command_id)
        if receipt is None:
            raise Refused("file_cancelled", f"the write was cancelled: {place.key} is unchanged")
        accepted: File = receipt.state
        assert accepted.draft is not None
        first = accepted.draft
        if receipt.duplicate and first.digest != await in_thread(self._digest, first.path, data):
            raise Refused(
                "command_id_reused",
                f"that command_id has written other content to {place.key}: use a new one",
            )
        if failure := failure_of(await self._ended(place, accepted.writes), accepted.writes):
            raise Refused(failure.code, f"{place.key}: {failure.reason}")
        return replace(
            result,
            duplicate=receipt.duplicate,
            version=accepted.version + 1,
            checksum=_checksum(data),
            size=len(data),
        )

    async def _offer(self, job: Job, place: Place, data: bytes, cause: str) -> Receipt[File]:
        """Makes a draft, and hands it from its lease to the machine in one commit."""
        await self._ended(place)  # The draft takes its mode from what that leaves.
        path = await in_thread(disk.draft_for, place.root, place.path)
        digest = await in_thread(self._digest, path, data)
        root, mode = (
            handlers.stored(place.root),
            0o600 if job.capability == "config.write" else 0o644,
        )
        async with self._leased(place, root, path) as disown:
            inode = await in_thread(
                disk.write_draft, place.root, path, place.path, data, mode, job.executable
            )
            while True:
                write = await self._compare(
                    job, place, Draft(root, path, place.path, inode, digest)
                )
                try:
                    receipts = await self._engine.send_all(
                        [write, disown], command_id=job.command_id, cause=cause
                    )
                    return receipts[0]
                except Error as error:  # Another process may have come first.
                    if error.code not in ("file_busy", "version_conflict"):
                        raise

    async def _compare(self, job: Job, place: Place, draft: Draft) -> Send:
        while True:
            await self._ended(place)
            seen = self._engine.version(workspace, place.key)
            if self._engine.state(workspace, place.key).draft is None:
                break
        if job.expected_checksum is None:
            return Send(workspace, place.key, Write(draft, job.expected_version))
        try:
            old = await in_thread(_read, place, jobs.MOST_FILE_BYTES)
        except FileNotFoundError:
            matches = False
        else:
            matches = _checksum(old.data) == job.expected_checksum
            draft = replace(draft, replaces=old.stamp)
        return Send(workspace, place.key, Write(draft, job.expected_version, matches), seen)

    @contextlib.asynccontextmanager
    async def _leased(self, place: Place, root: str, path: str) -> AsyncIterator[Send]:
        """The draft is removed afterwards, unless what this gives has been sent."""
        scope, lease = f"workspace/{place.key}", os.path.basename(path)
        while True:
            try:
                await hold(self._engine, scope, lease, handlers.draft_resource(root, path))
                break
            except Refused as refusal:  # Another process began a release just now.
                if refusal.code != "cleanup_pending":
                    raise
        try:
            yield Send(cleanup, scope, Disown(lease))
        finally:
            # If this fails the lease stays, and an engine goes on with it.
            with trio.CancelScope(shield=True), contextlib.suppress(Error, OSError):
                if self._engine.state(cleanup, scope).lease(lease):
                    try:
                        await release(self._engine, scope, lease, timeout=PATIENCE)
                    except DiskFull:  # The draft may be what leaves no room to record its release.
                        await in_thread(disk.remove_draft, place.root, path)
                        await release(self._engine, scope, lease, timeout=PATIENCE)

    def _digest(self, draft: str, data: bytes) -> str:
        """Salted too, so that the log does not even show which contents are equal."""
        key, salted = disk.digest_key(self._scopes.root), draft.encode() + b"\0" + data
        return hashlib.blake2b(salted, key=key, digest_size=16).hexdigest()


def _checksum(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _read(place: Place, most: int) -> disk.Content:
    content = disk.read(place.root, place.path, most)
    if len(content.data) > most:
        raise Refused("file_read_too_large", f"{place.key} has more than {most:,} bytes")
    return content


def _list(job: Job, place: Place, result: Result) -> Result:
    limit, walk = job.limit or jobs.USUAL_ENTRIES, Walk(bool(job.recursive), job.after or "")
    try:
        with (
            disk.folder(place.root, place.path) as folder,
            contextlib.closing(walk.entries(folder, place.target and f"{place.target}/")) as every,
        ):
            entries = (Entry(os.path.basename(path), kind, path, path) for path, kind in every)
            wanted = (it for it in entries if fnmatch.fnmatchcase(it.name, job.filter or "*"))
            found = tuple(itertools.islice(wanted, limit + 1))
    except FileNotFoundError:
        if place.target:
            raise
        found = ()  # A workspace gets its folder with its first file.
    result = replace(result, unreadable=tuple(walk.unreadable) or None)
    return replace(result, entries=found[:limit], truncated=len(found) > limit)


class Walk:
    """Walks a folder in the order of its paths, lazily, so a page costs only what it covers."""

    def __init__(self, recursive: bool, after: str) -> None:
        self._recursive = recursive
        self._after = after
        self._visited = 0
        self.unreadable: list[str] = []
        """The first folders that it was not allowed to enter."""

    def entries(self, folder: int, prefix: str) -> Generator[tuple[str, str], None, None]:
        """The path and the kind of each entry. `prefix` is empty, or ends with a slash."""
        for name, kind in self._sorted(folder):
            path = prefix + name
            if not name.endswith("/"):
                if path > self._after:
                    yield path, kind
            elif path > self._after or self._after.startswith(path):
                yield from self._below(folder, name[:-1], path)

    def _sorted(self, folder: int) -> list[tuple[str, str]]:
        """What is in a subfolder sorts as its name and a slash: `a`, `a.txt`, `a/b`."""
        found = []
        with os.scandir(folder) as entries:
            for entry in entries:
                self._visited += 1
                if self._visited > MOST_VISITED:
                    raise Refused(
                        "file_list_too_large",
                        f"a listing looks at {MOST_VISITED:,} entries at most: "
                        "list a folder further down",
                    )
                if not entry.name.startswith(disk.RESERVED):
                    found.append((entry.name, kind := _kind(entry)))
                    if self._recursive and kind == "directory":
                        found.append((f"{entry.name}/", kind))
        return sorted(found)

    def _below(self, parent: int, name: str, prefix: str) -> Generator[tuple[str, str], None, None]:
        if prefix.count("/") > MOST_DEPTH:
            raise Refused(
                "file_list_too_large", f"a listing goes {MOST_DEPTH} folders deep at most"
            )
        try:
            folder = disk.enter(parent, name)
        except PermissionError:
            if len(self.unreadable) < MOST_UNREADABLE:
                self.unreadable.append(prefix.removesuffix("/"))
            return
        except OSError as error:
            if error.errno in _PASSED_OVER:
                return
            raise
        try:
            yield from self.entries(folder, prefix)
        finally:
            os.close(folder)


def _kind(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return "symlink"
    if entry.is_dir(follow_symlinks=False):
        return "directory"
    return "file" if entry.is_file(follow_symlinks=False) else "other"
