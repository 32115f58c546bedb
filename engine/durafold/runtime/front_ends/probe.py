"""Runs a health check in a thread, so that its caller gets an answer in time whatever hangs."""

import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future

from durafold.core.errors import DiskFull, Error
from durafold.core.health import Health
from durafold.core.locks import new_lock
from durafold.log.file.folder import Folder
from durafold.log.file.headroom import Headroom
from durafold.runtime.effects.handlers import describe_failure

HEALTH_TIMEOUT = 2.0
_LEAST_FREE = 256 << 10


def unwell(error: Exception) -> Health:
    """Others may see it, so it repeats only the text of the engine's own errors."""
    return Health(False, str(error) if isinstance(error, Error) else describe_failure(error))


def verdict(check: Callable[[], object]) -> Health:
    try:
        check()
    except Exception as error:
        return unwell(error)
    return Health(True)


def check_room(place: object, headroom: Headroom | None) -> None:
    """An engine with headroom goes on committing on a full disk."""
    if isinstance(place, Folder) and headroom is None:
        disk = shutil.disk_usage(place.root)
        if disk.total and disk.free < _LEAST_FREE:
            raise DiskFull(f"the disk of {place.root} is full")


def overdue(seconds: float) -> Health:
    return Health(False, f"the log has not answered within {seconds:g} s")


class Probe:
    """Callers share the check that is under way, so a log that hangs costs one thread."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._latest: Future[Health] | None = None

    def start(self, check: Callable[[], object]) -> Future[Health]:
        with self._lock:
            if self._latest is None or self._latest.done():
                answer: Future[Health] = Future()
                answer.set_running_or_notify_cancel()  # An impatient waiter can't cancel it.
                try:
                    threading.Thread(
                        target=lambda: answer.set_result(verdict(check)),
                        name="durafold health",
                        daemon=True,
                    ).start()
                except RuntimeError:
                    answer.set_result(Health(False, "this process can start no more threads"))
                self._latest = answer
            return self._latest


def await_answer(answer: Future[Health], seconds: float) -> Health:
    try:
        return answer.result(min(seconds, threading.TIMEOUT_MAX))
    except TimeoutError:
        return overdue(seconds)
