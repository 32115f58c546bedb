"""Serves the process machine's `WatchFiles`."""

import os
import time

from durafold import Attempt, AttemptFailed, Handler, Retry
from durafold.supervisor.process import specs
from durafold.supervisor.process import vocabulary as v


async def watch_files(effect: v.WatchFiles, attempt: Attempt) -> v.NoteFilesChanged:
    since = effect.since or time.time()
    from durafold.supervisor.watch import watcher

    if (spec := specs.load(effect.spec)) is None:
        raise AttemptFailed("its spec is missing from the data folder: `durafold up` restores it")
    latest, *others = await watcher.changed_since(since, spec.cwd, effect.patterns)
    name = os.fsencode(os.path.relpath(latest, spec.cwd)).decode(errors="backslashreplace")
    return v.NoteFilesChanged(effect.generation, name, len(others))


HANDLER = Handler(watch_files, retry=Retry(delay=5.0, max_delay=60.0), concurrency=None)
