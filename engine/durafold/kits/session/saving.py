"""Writes results to a file, whole or not at all. The draft is leased, so a crash leaves none."""

import contextlib
import errno
import hashlib
import os
import stat
import uuid

import trio

from durafold import Engine, Error
from durafold.cleanup import CleanupIncomplete, finish, make_directory, this_host
from durafold.kits.cleanup.model import Release, cleanup
from durafold.kits.session.errors import SaveFailed
from durafold.kits.session.results import Results, Saved
from durafold.os import files


async def save(engine: Engine, results: Results, path: str, timeout: float | None) -> Saved:
    folder, name = os.path.dirname(path), uuid.uuid4().hex
    # A scope for each folder: leftovers on a broken disk must not prevent a save to a sound one.
    scope = "session-save/" + hashlib.sha256(f"{this_host()}:{folder}".encode()).hexdigest()[:16]
    drafts = os.path.join(folder, f".durafold-{name}")
    size, failure, reason = 0, None, ""
    try:
        await make_directory(engine, scope, name, drafts)
        size = await trio.to_thread.run_sync(_write, results, drafts, path)
    except (OSError, Error) as error:
        failure = error
    finally:
        with trio.CancelScope(shield=True):
            lease = (await engine.send(cleanup, scope, Release(name))).state.lease(name)
    try:
        await finish(engine, scope, leases=[lease] if lease else [], timeout=timeout)
    except CleanupIncomplete as incomplete:
        reason = incomplete.reason  # The lease goes on retrying, and a saved file is sound.
    if failure is None:
        return Saved(path, size)
    failed = SaveFailed._of(path, getattr(failure, "strerror", None) or str(failure))
    failed._follow(engine, scope, name, reason)
    raise failed from failure


def _write(results: Results, drafts: str, path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        # A rename would put a file in the place of /dev/null, a pipe or a link.
        if not stat.S_ISREG(os.lstat(path).st_mode):
            raise OSError(errno.EEXIST, "it exists, and is not a regular file")
    data = results.encode()
    files.replace(path, os.path.join(drafts, "results"), [data])
    files.sync(os.path.dirname(path))
    return len(data)
