"""Waits for watched files to change. The owner imports this only once a process has `watch`.

watchfiles says when to look, and the difference between two surveys says what has changed. So a
temporary file that has come and gone is no change, however it was named. It is given each folder
by itself, since its own recursion would spend the kernel's watches on .git and node_modules.

A file counts when it is written, replaced, made, removed or given another mode, and links are
followed. A change that came while there was no owner is found by its time. So a file that was only
removed, or moved with its folder, in that time or in the first moment of a start is missed.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator

import trio
from watchfiles import Change
from watchfiles._rust_notify import RustNotify  # Documented, and alone in saying when it is armed.

from durafold.supervisor.waiting import first_of
from durafold.supervisor.watch.echoes import Echoes
from durafold.supervisor.watch.files import Survey

QUIET = 0.3
"""A burst of changes is over after so many seconds without one."""
LONGEST_BURST = 10.0
_STEP_MILLISECONDS = 100
_POLL_SECONDS = 1.0
_CLOCK_TICK = 0.02
"""By this much, the time on a file may be behind the clock."""

_shared: dict[tuple[str, tuple[str, ...]], "_Watcher"] = {}


class OwnFiles(Exception):
    """The process has been found to write these itself. From now on that is no change."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths


async def changed_since(
    since: float, cwd: str, patterns: tuple[str, ...], echoes: Echoes | None = None
) -> list[str]:
    """The files that have changed after that time, once there are any. The latest comes first."""
    echoes = echoes or Echoes()
    echoes.begin(since)
    known, own = dict[str, float](), echoes.own_files()
    pauses: dict[str, float] = {}

    def news() -> dict[str, float]:
        return {it: at for it, at in watcher.since(since).items() if known.get(it) != at}

    async def hear() -> None:
        while not news():
            async with watcher.turn:
                if not news():
                    await trio.to_thread.run_sync(watcher.advance, limiter=watcher.thread)

    async def sit_out() -> None:
        """It asks the files, since the watcher says nothing until a burst is over."""
        if not pauses:
            await trio.sleep_forever()
        while (end := max(_touched(it, known[it]) + pauses[it] for it in pauses)) > time.time():
            await trio.sleep(max(end - time.time(), 0))

    with _watcher(cwd, patterns) as watcher:
        while True:
            await first_of(hear, sit_out)
            for path, at in (found := news()).items():
                known[path] = at
                if (pause := echoes.pause(path, at)) is not None:
                    pauses[path] = pause
            if due := [path for path, pause in pauses.items() if not found or not pause]:
                for path in due:
                    echoes.note_restart(path)
                return sorted(pauses, key=lambda it: -known[it])
            if learnt := echoes.own_files() - own:
                raise OwnFiles(sorted(learnt))


def _touched(path: str, known: float) -> float:
    try:
        at = os.stat(path).st_ctime
    except OSError:
        return known
    return at if known < at <= time.time() else known


@contextlib.contextmanager
def _watcher(cwd: str, patterns: tuple[str, ...]) -> Iterator["_Watcher"]:
    """Replicas share one, since a user may have only 128 of the kernel's."""
    watcher = _shared.setdefault((cwd, patterns), _Watcher(cwd, patterns))
    watcher.users += 1
    try:
        yield watcher
    finally:
        watcher.users -= 1
        if not watcher.users:
            del _shared[cwd, patterns]
            watcher.disarm()


class _Cancellation:
    def is_set(self) -> bool:
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled:
            return True
        return False


class _Watcher:
    def __init__(self, cwd: str, patterns: tuple[str, ...]) -> None:
        self.users = 0
        self.turn = trio.Lock()
        self.thread = trio.CapacityLimiter(1)  # It waits for hours, so not in the common pool.
        self._cwd, self._patterns = cwd, patterns
        self._changes: dict[str, float] = {}
        self._known: Survey | None = None
        self._known_at = 0.0
        self._notify: RustNotify | None = None
        self._armed: dict[str, int] = {}
        self._is_behind = True
        """Something may have happened that the known survey lacks."""

    def since(self, moment: float) -> dict[str, float]:
        return {path: at for path, at in self._changes.items() if at > moment}

    def disarm(self) -> None:
        if self._notify:
            self._notify.close()
        self._notify, self._armed = None, {}

    def advance(self) -> None:
        """Returns after the next burst. The first call finds what has changed before it."""
        # A wait that is cancelled drops what it has heard, so the next call must look anew.
        was_behind, self._is_behind = self._is_behind, True
        if not was_behind and self._known:
            self._hear(self._known, math.inf if self._notify else _POLL_SECONDS)
        end, survey = time.monotonic() + LONGEST_BURST, self._known
        while True:
            while survey and self._hear(survey, QUIET) and time.monotonic() < end:
                pass
            began, before, survey = time.time(), survey, self._survey()
            if survey.places != self._armed:
                self._arm(survey)  # What happened in a new folder until now has not been heard.
                if time.monotonic() < end:
                    continue
            elif time.monotonic() < end and not self._has_settled(before, survey):
                continue
            else:
                self._is_behind = False
            return self._take(survey, began)

    def _survey(self) -> Survey:
        return Survey(self._cwd, self._patterns, os.curdir)

    def _has_settled(self, before: Survey | None, survey: Survey) -> bool:
        if self._notify:
            return not self._hear(survey, _STEP_MILLISECONDS / 1000)
        return before is not None and before.files == survey.files

    def _arm(self, survey: Survey) -> None:
        """Where the kernel has no watch to spare, or its word is not trusted, the files are
        surveyed each second instead."""
        self.disarm()
        self._armed = survey.places
        if os.environ.get("WATCHFILES_FORCE_POLLING", "").lower() in ("", "false", "disabled"):
            with contextlib.suppress(OSError, RuntimeError, UnicodeError):
                self._notify = RustNotify([*survey.places], False, False, 0, False, True)

    def _hear(self, survey: Survey, seconds: float) -> bool:
        """Whether anything that may matter has happened within that time."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            trio.from_thread.check_cancelled()
            if self._notify is None:
                time.sleep(min(left, _STEP_MILLISECONDS / 1000))
                continue
            step, timeout = _STEP_MILLISECONDS, math.ceil(min(left, 3600) * 1000)
            try:
                news = self._notify.watch(step, step, timeout, _Cancellation())
            except (OSError, RuntimeError):  # As for a name that is not UTF-8. It does not recover.
                self.disarm()
                return True
            if isinstance(news, set) and any(survey.may_concern(path) for _, path in news):
                if any(kind != Change.modified and path in survey.places for kind, path in news):
                    self._armed = {}  # A folder that is made anew may get its old inode.
                return True
        return False

    def _take(self, survey: Survey, began: float) -> None:
        now = time.time()
        # A time in the future would count as a change for each new generation.
        times = {path: at for path, at in survey.touched.items() if at <= now}
        if known := self._known:
            # What was deleted, or came with its folder, has no time of its own.
            recent = self._known_at - _CLOCK_TICK
            changed = {path for path, _ in known.files.items() ^ survey.files.items()}
            news = {it: times[it] if times.get(it, 0) > recent else began for it in sorted(changed)}
            gone = self._changes.keys() - survey.files.keys() if news else set()
            times = {it: at for it, at in self._changes.items() if it not in gone} | news
        self._changes, self._known, self._known_at = times, survey, began
