"""Has declared engines follow their process: through a fork, and to each way that it may end."""

import atexit
import contextlib
import importlib
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import Any, Protocol

from durafold.runtime.telemetry.flushing import flush_providers


class Follower(Protocol):
    def _begin_closing(self) -> Iterable[Future[None]]: ...
    def _leave_to_the_parent(self) -> None: ...
    def _start_afresh(self) -> None: ...


_followers: "weakref.WeakSet[Follower]" = weakref.WeakSet()
_terminating = threading.Event()


def follow(follower: Follower) -> None:
    _followers.add(follower)
    _catch_sigterm()


def watch_for_the_end() -> None:
    """At each opening, since a server may have set itself up, or forked, since the last."""
    _catch_sigterm()
    _follow_uvicorn()
    if threading.main_thread().is_alive():  # Or the exit has begun, and this would come too late.
        # Last in, first out: ahead of what handlers use, such as OpenTelemetry's providers.
        atexit.unregister(close_all)
        atexit.register(close_all)
        with contextlib.suppress(RuntimeError, AttributeError):
            # These hooks come before atexit's. One of them ends every ThreadPoolExecutor.
            importlib.import_module("concurrent.futures.thread")
            threading._register_atexit(_close_unless_in_use)  # type: ignore[attr-defined]
    # The children of these two end with os._exit, which skips atexit.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _close_and_flush, exitpriority=100)
    if signals := sys.modules.get("celery.signals"):
        signals.worker_process_shutdown.connect(_close_and_flush, weak=False)


def close_all() -> None:
    wait([closed for it in list(_followers) for closed in it._begin_closing()])


def _close_and_flush(**_: object) -> None:
    """For the endings that skip atexit, where OpenTelemetry would export what it holds."""
    close_all()
    flush_providers()


def _close_unless_in_use() -> None:
    """Python has yet to wait for the program's other threads, and they may need their engine."""
    main = threading.main_thread()
    if _terminating.is_set() or all(it.daemon or it is main for it in threading.enumerate()):
        close_all()


def reset_all() -> None:
    """Between tests: closes every declared engine, and lets its next use open it."""
    close_all()
    for follower in list(_followers):
        follower._start_afresh()


def _catch_sigterm() -> None:
    """Only where it would otherwise kill the process on the spot."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not _terminating.is_set():
        signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(*_: object) -> None:
    _terminating.set()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:  # In a thread, since the code that was interrupted may be in the middle of a commit.
        threading.Thread(target=_terminate, name="durafold closing", daemon=False).start()
    except RuntimeError:
        os.kill(os.getpid(), signal.SIGTERM)


def _terminate() -> None:
    try:
        _close_and_flush()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(128 + signal.SIGTERM)  # A container's first process is immune to that signal.


def stay_if_terminating() -> None:
    """Keeps the main thread from reporting as an error that SIGTERM has closed its engine."""
    if _terminating.is_set() and threading.current_thread() is threading.main_thread():
        threading.Event().wait()


def _follow_uvicorn() -> None:
    """It ends by raising SIGTERM again, unhandled, and Django has no lifespan to close in."""
    server: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    kind = getattr(sys.modules.get("uvicorn.server"), "Server", ())
    if not isinstance(server, kind) or "shutdown" in vars(server):
        return
    import asyncio

    shutdown = server.shutdown

    async def shutdown_and_close(*args: object, **kwargs: object) -> None:
        await shutdown(*args, **kwargs)
        await asyncio.to_thread(_close_and_flush)

    server.shutdown = shutdown_and_close


def _in_the_child() -> None:
    global _terminating
    _terminating = threading.Event()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:  # It may never use an engine.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for follower in list(_followers):
        follower._leave_to_the_parent()


atexit.register(close_all)
os.register_at_fork(after_in_child=_in_the_child)
