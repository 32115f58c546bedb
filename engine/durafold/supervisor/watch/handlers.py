"""Serves the process machine's `WatchFiles`."""

import os
import time

from durafold import Attempt, AttemptFailed, Handler, Retry
from durafold.supervisor.process import specs
from durafold.supervisor.process import vocabulary as v


async def watch_files(effect: v.WatchFiles, attempt: Attempt) -> v.NoteFilesChanged:
    since = effect.since or time.time()
    from durafold.supervisor.watch import echoes, watcher

    if (spec := specs.load(effect.spec)) is None:
        raise AttemptFailed("its spec is missing from the data folder: `durafold up` restores it")
    try:
        changed = await watcher.changed_since(
            since, spec.cwd, effect.patterns, echoes.of(attempt.key)
        )
    except watcher.OwnFiles as own:  # It is said once, where `why` and `top` show it.
        more = f" and {len(own.paths) - 1} more" if own.paths[1:] else ""
        raise AttemptFailed(
            f"{_name(own.paths[0], spec.cwd)}{more} changed after each start, which no longer "
            'restarts it: leave what it writes out of `watch`, with "!"'
        ) from None
    return v.NoteFilesChanged(effect.generation, _name(changed[0], spec.cwd), len(changed) - 1)


def _name(path: str, cwd: str) -> str:
    return os.fsencode(os.path.relpath(path, cwd)).decode(errors="backslashreplace")


HANDLER = Handler(watch_files, retry=Retry(delay=5.0, max_delay=60.0), concurrency=None)
