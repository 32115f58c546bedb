"""The declared engine for programs without an event loop."""

from typing import Self

from durafold.core.health import Health
from durafold.log.file.headroom import Headroom
from durafold.runtime.effects.threads import Around
from durafold.runtime.front_ends.arguments import check_seconds
from durafold.runtime.front_ends.blocking import Engine
from durafold.runtime.front_ends.declaration import THREADS, Declared, Opening, Place, forward
from durafold.runtime.front_ends.probe import HEALTH_TIMEOUT, await_answer, unwell
from durafold.runtime.front_ends.wiring import (
    CACHE_BYTES,
    CLOSE_TIMEOUT,
    LOCK_TIMEOUT,
    ROLLBACK_AFTER,
    Handlers,
    Machines,
    Options,
)


class DeclaredEngine(Declared[Engine], Engine):
    """An engine that each process opens at its first use. Get one from `declare_engine`."""

    def open(self) -> None:
        """Open it now, so that its effects run. This also opens one that was closed."""
        self._open(again=True).engine()

    def close(self) -> None:
        """Close it in this process, and wait for that. The end of the process does so too."""
        for closed in self._begin_closing():
            closed.result()

    def health(self, *, timeout: float = HEALTH_TIMEOUT) -> Health:
        """Whether it could commit now. It opens the engine, and answers within `timeout`."""
        seconds = check_seconds("timeout", timeout)
        try:
            opening = self._open()
        except Exception as error:
            return unwell(error)
        return await_answer(self._probe.start(lambda: opening.engine()._check()), seconds)

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _begin(self, options: Options) -> Opening[Engine]:
        return Opening(options, Engine, self)


forward(DeclaredEngine, Engine)


def declare_engine(
    location: Place,
    machines: Machines,
    *,
    handlers: Handlers = (),
    run_effects: bool = True,
    threads: int | None = THREADS,
    around_attempt: Around | None = None,
    lock_timeout: float = LOCK_TIMEOUT,
    history_limit: int | None = None,
    close_timeout: float = CLOSE_TIMEOUT,
    rollback_after: float = ROLLBACK_AFTER,
    cache_bytes: int = CACHE_BYTES,
    strict: bool = False,
    headroom: Headroom | None = None,
) -> DeclaredEngine:
    """An engine for a module's top level. It opens at its first use in each process, a forked one
    too, and closes as the process ends.

    `location` may be a function, which is called at each opening. Without `run_effects` it only
    sends and reads, except under `durafold worker`. The rest is as for `open_engine`.
    """
    return DeclaredEngine(
        location,
        machines,
        handlers,
        run_effects=run_effects,
        threads=threads,
        around_attempt=around_attempt,
        lock_timeout=lock_timeout,
        history_limit=history_limit,
        close_timeout=close_timeout,
        rollback_after=rollback_after,
        cache_bytes=cache_bytes,
        strict=strict,
        headroom=headroom,
        front_end="blocking",
    )
