"""The calls of a session: each sends a command, waits, and puts the outcome into words."""

import contextlib
import errno
import hashlib
import inspect
import os
import stat
import uuid
from typing import Any, Generic, Literal, TypeVar

import msgspec
import trio

from durafold import (
    Engine,
    Error,
    Reader,
    Receipt,
    Refused,
    Send,
    UsageError,
    VersionConflict,
    WaitTimeout,
    replace,
)
from durafold.cleanup import CleanupIncomplete, finish, make_directory, this_host
from durafold.kits.cleanup.model import DIRECTORY, LeaseEnded, Release, Resource, Scope, cleanup
from durafold.kits.session.clients import (
    CancelToken,
    Client,
    OpenCall,
    Results,
    Saved,
    calls,
    clients,
)
from durafold.kits.session.errors import (
    CloseFailed,
    OpenCancelled,
    OpenFailed,
    SaveFailed,
    SessionError,
    StartFailed,
)
from durafold.kits.session.model import (
    DOCUMENTS,
    Cancel,
    Close,
    Health,
    Lineage,
    NoteCleared,
    NoteNotReleased,
    Open,
    Reclaim,
    SessionState,
    require_turn,
    scope_of,
    session,
)
from durafold.kits.session.provider import Provider
from durafold.kits.session.reactions import handing_over
from durafold.os import files
from durafold.os.arguments import Path, resolve
from durafold.os.processes import holders
from durafold.toolkit import (
    AnyEngine,
    blocking_side,
    check_name,
    check_seconds,
    portable_method,
    require_handlers,
    trio_side,
)

E = TypeVar("E", bound=AnyEngine, covariant=True)
_Read = tuple[int, SessionState, Scope]
"""The version and the state of a session, and its scope, as they were together."""


class Status(msgspec.Struct, frozen=True):
    """The fields after the first two are None or empty when there is no run."""

    open: bool = False
    cleanup_pending: bool = False
    run_id: str | None = None
    target: str | None = None
    health: Health | None = None
    """As last seen."""
    lineage: Lineage | Literal["not_observed"] | None = None
    documents: tuple[str, ...] = ()
    """Their paths."""
    leftovers: tuple[Resource, ...] = ()
    cleanup_error: str | None = None


def _status_of(state: SessionState, scope: Scope, holder_is_gone: bool) -> Status:
    """From the session's own state and that of its lease."""
    if (run := state.run) is None:
        return Status()
    lease, live = scope.lease(run.id), run.live and not holder_is_gone
    owed = None if live else lease
    if not (live or owed):
        return Status()
    return Status(
        open=live and run.phase == "open",
        cleanup_pending=owed is not None,
        run_id=run.id,
        target=run.target,
        health=run.health,
        lineage=run.lineage or "not_observed",
        documents=tuple(
            it.name for it in (lease.resources if lease else ()) if it.kind == DOCUMENTS
        ),
        leftovers=owed.leftovers if owed else (),
        cleanup_error=(owed.error or None) if owed else None,
    )


class Closed(msgspec.Struct, frozen=True):
    saved: Saved | None = None
    retained: tuple[str, ...] = ()
    """The paths of the documents that were kept."""


class Session(Generic[E]):
    """A named session of a log. `open`, `execute` and `close` block or are awaited, as `engine`'s
    methods are. `timeout` bounds each wait for a cleanup or for another call's open.

    Only `open` needs the provider. While another process holds the session, `open`, `execute` and
    `close` are refused with `session_in_use`; once its run has ended, anyone may retry the cleanup.
    If another open outlasts `timeout`, the code is `session_busy`.

    A client outlives the engine's block, and is still there if its process opens the log again. A
    session whose process died, or whose cleanup ended after the call, is not erased until its next
    `close`.
    """

    def __init__(
        self,
        engine: E,
        name: str,
        provider: Provider[Any] | None = None,
        *,
        timeout: float | None = 120.0,
    ) -> None:
        self._engine = trio_side(engine)
        self._given = engine
        self._name = check_name("a session's name", name)
        self._scope = check_name("a session's scope", scope_of(self._name))
        for method in ("start", "execute", "close") if provider is not None else ():
            function = getattr(provider, method, None)
            plain = callable(function) and not inspect.iscoroutinefunction(function)
            if not plain or isinstance(provider, type):
                raise UsageError(f"a provider must be an object with a plain method `{method}`")
        self._provider = provider
        self._timeout = None if timeout is None else check_seconds("timeout", timeout)
        self._last: Client | None = None
        """Whose results a repeated `close` saves again."""
        self.status()

    @property
    def engine(self) -> E:
        return self._given

    def status(self) -> Status:
        """Changes nothing, and is never awaited."""
        _, state, scope = self._read()
        return _status_of(state, scope, holder_is_gone=bool(self._reclaiming(state)))

    @portable_method
    async def open(self, target: Path, *, cancel: CancelToken | None = None) -> Status:
        """Open a target, in place of any other. A path object is made absolute.

        The target that is already open keeps its client, unless that is unhealthy. If the new
        target won't start, its leftovers are released and the old one is reopened under a new run
        id. If a release fails on the way, nothing more starts.

        What the `cancel` token does depends on when it is cancelled. Each case raises
        `OpenCancelled`:

        - Before the call: nothing is touched.
        - While the last run is released: that cleanup finishes, and nothing starts, not even the
          old target.
        - During the start: `run.cancelled` turns true, and once `start` returns it counts as
          failed.

        If the calling task is cancelled, or gets Ctrl-C, the call ends at once. The engine releases
        what the open had acquired and reopens nothing, though an open that was just finishing may
        succeed.
        """
        if self._provider is None:
            raise UsageError(f"session {self._name!r} was given no provider, so it can't open")
        require_handlers(self._engine, session, "session.MACHINES and session.HANDLERS")
        text = os.path.abspath(target) if isinstance(target, os.PathLike) else target
        command = Open(str(uuid.uuid4()), check_name("a target", text), holders.this_process())
        if not isinstance(cancel, (CancelToken, type(None))):
            raise UsageError(f"cancel must be a CancelToken, not {type(cancel).__name__}")
        call = calls[command.opening] = OpenCall(self._provider, cancel or CancelToken())
        try:
            state = await self._open(command, call)
        finally:
            call.left = True
            del calls[command.opening]
        outcome = state.outcome
        if outcome and outcome.opening == command.opening and outcome.verdict != "opened":
            error = self._open_error(command.target, call, state)
            await self._note_if_cleared()
            raise error
        return _status_of(state, self._engine.state(cleanup, self._scope), holder_is_gone=False)

    @portable_method
    async def execute(self, request: Any) -> Any:
        """Pass a request to the open target's client. What the provider raises is raised here."""
        _, state, _ = read = self._read()
        if self._reclaiming(state):
            with contextlib.suppress(CleanupIncomplete):  # The refusal that follows tells of it.
                await self._end_run(read)
            state = self._engine.state(session, self._name)
        if state.run is None or state.run.phase != "open":
            pending = ", and its cleanup is pending" if self.status().cleanup_pending else ""
            raise Refused(
                "no_active_target", f"session {self._name!r} has no open target{pending}: open one"
            )
        require_turn(state, holders.this_process(), self._name)
        if (client := clients.get(state.run.id)) is None:
            raise Refused("no_active_target", f"run {state.run.id} has ended: open a target")
        left = False
        try:
            return await trio.to_thread.run_sync(
                client.execute,
                blocking_side(self._engine),
                request,
                lambda: left,
                abandon_on_cancel=True,
                limiter=trio.CapacityLimiter(1),
            )
        finally:
            left = True

    @portable_method
    async def close(
        self,
        *,
        retain_documents: bool | None = None,
        save_to: Path | None = None,
        retry_operation: str | None = None,
    ) -> Closed:
        """Close the target, or retry the cleanup of the last one.

        `retain_documents=None` leaves an earlier choice standing. `save_to` first writes the
        results to that file. `retry_operation` is what a failure tells its reader to call again:
        the documents then wait for that call.

        The choice about the documents is in the log, and survives restarts. `Closed.retained` names
        only those that were still there. `save_to` replaces a regular file; a link, a pipe or a
        device there fails the save. A close sets `run.cancelled`, and waits 5 s for a running
        `execute`. Closing nothing succeeds.
        """
        if not isinstance(retain_documents, (bool, type(None))):
            raise UsageError(f"retain_documents must be a bool or None, not {retain_documents!r}")
        if retry_operation is not None:
            check_name("retry_operation", retry_operation)
        keep = None if retain_documents is None else (DOCUMENTS,) if retain_documents else ()
        path = None if save_to is None else resolve(save_to)
        kept, saved, saved_run = None, None, None
        while kept is None:
            _, state, scope = read = await self._turn()
            if not self._reclaiming(state):
                require_turn(state, holders.this_process(), self._name)
            if path is not None and (saved is None or saved_run is not self._last):
                saved_run = self._last
                saved = await self._save(path, state, scope)
            if (run := state.run) is None:
                return Closed()
            try:
                kept = await self._end_run(read, keep, offered=retry_operation is not None)
            except CleanupIncomplete as failure:
                done = f" ({saved.size:,} bytes were saved to {saved.path})" if saved else ""
                error = CloseFailed(f"run {run.id} did not close at this call{done}")
                error.saved, error._operation = saved, retry_operation
                raise self._with_cleanup(error, run.id, failure.reason) from error.__cause__
        # A removal that was called off may have got to its end all the same.
        there = (it.name for it in kept if it.host != this_host() or os.path.lexists(it.name))
        return Closed(saved, tuple(there))

    def _read(self) -> _Read:
        engine = self._engine
        while True:
            version = engine.version(session, self._name)
            state, scope = engine.state(session, self._name), engine.state(cleanup, self._scope)
            if engine.version(session, self._name) == version:
                return version, state, scope

    def _reclaiming(self, state: SessionState) -> list[Send]:
        gone = state.holder is not None and holders.is_gone(self._engine, state.holder)
        return [Send(session, self._name, Reclaim(state.holder or ""))] if gone else []

    async def _turn(self) -> _Read:
        """Wait for this process's own open to end. Another process's is refused."""
        me = holders.this_process()
        await self._close_the_written_off()

        def free(state: SessionState) -> bool:
            return state.opening is None or state.opening.holder != me

        while not free((read := self._read())[1]):
            try:
                await self._engine.wait(session, self._name, free, timeout=self._timeout)
            except WaitTimeout:
                version, state, _ = self._read()
                run, opening = state.run, state.opening
                is_left = opening and opening.holder == me and opening.id not in calls
                if not (is_left and run and run.phase == "retired"):
                    require_turn(state, me, self._name)
                    continue
                # Its caller has left, so nobody else ends its wait for that release.
                await self._commit(version, [Send(session, self._name, NoteNotReleased(run.id))])
        if read[1].run and (client := clients.get(read[1].run.id)):
            self._last = client
        return read

    async def _close_the_written_off(self) -> None:
        """This host was taken for gone, so no lease will close the clients that it had then."""
        engine = blocking_side(self._engine)
        for client in list(clients.values()):
            run = client.run
            is_ours = run._session == self._name and trio_side(run._engine) is self._engine
            if is_ours and self._engine.state(cleanup, self._scope).lease(run.id) is None:
                self._last = client
                with contextlib.suppress(Exception):  # The next call tries again.
                    # Nobody was asked about its documents, so they are retained.
                    await trio.to_thread.run_sync(client.close, engine, True)
                    clients.pop(run.id, None)

    async def _commit(self, version: int, sends: list[Send]) -> list[Receipt[Any]] | None:
        """None if the session has changed since it was read."""
        first = msgspec.structs.replace(sends[0], expected_version=version)
        try:
            return await self._engine.send_all([first, *sends[1:]])
        except VersionConflict:
            return None

    async def _end_run(
        self, read: _Read, keep: tuple[str, ...] | None = None, offered: bool = False
    ) -> list[Resource] | None:
        """Ends the run if it is live, and sees its release through. Returns what was kept.

        None if the session has changed since it was read, and nothing was done.
        """
        version, state, scope = read
        run = state.run
        assert run is not None
        # An offer that an earlier close made still stands.
        offered = offered or (run.phase == "retired" and any(it.guarded for it in scope.leases))
        sends = [
            *self._reclaiming(state),
            Send(session, self._name, Close(holders.this_process())),
            *handing_over(self._name, run.id, keep, offered=offered),
        ]
        if (receipts := await self._commit(version, sends)) is None:
            return None
        kept = [it for e in receipts[-1].events if isinstance(e, LeaseEnded) for it in e.kept]
        if (lease := receipts[-1].state.lease(run.id)) is not None:
            kept = [it for it in lease.resources if it.kind in lease.keep]
            await finish(self._engine, self._scope, leases=[lease], timeout=self._timeout)
        await self._note_if_cleared()
        return kept

    async def _note_if_cleared(self) -> None:
        """Lets the session end. If this fails it is only kept for longer, so the call need not."""
        with contextlib.suppress(Error):
            _, state, scope = self._read()
            if (run := state.run) and run.phase == "retired" and not scope.lease(run.id):
                await self._engine.send(session, self._name, NoteCleared(run.id))

    async def _open(self, command: Open, call: OpenCall) -> SessionState:
        """The state in which the open ended."""
        watching, ended = trio.Event(), SessionState()

        def has_ended(state: SessionState) -> bool:
            watching.set()
            return state.outcome is not None and state.outcome.opening == command.opening

        async def begin() -> None:
            nonlocal ended
            await watching.wait()  # Or the next open could overwrite the outcome unseen.
            if not (receipt := await self._begin(command, call)).events:
                ended = receipt.state
                nursery.cancel_scope.cancel()
                return
            nursery.start_soon(self._time_releases, command.opening, call)
            await call.cancelled.wait()
            await self._engine.send(session, self._name, Cancel(command.opening))

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(begin)
                ended = await self._engine.wait(session, self._name, has_ended)
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__
        return ended

    async def _begin(self, command: Open, call: OpenCall) -> Receipt[SessionState]:
        """What an earlier call or a dead holder has left is released first."""
        while True:
            version, state, scope = read = await self._turn()
            if call.token.cancelled:
                raise OpenCancelled._of(command.target, call.token.reason)
            run = state.run
            if run and (self._reclaiming(state) or (not run.live and scope.lease(run.id))):
                try:
                    await self._end_run(read)
                except CleanupIncomplete as failure:
                    error = _blocked(command.target, call.token, run.id)
                    raise self._with_cleanup(error, run.id, failure.reason) from error.__cause__
                continue
            call.previous = clients.get(run.id) if run else None
            if receipts := await self._commit(version, [Send(session, self._name, command)]):
                return receipts[0]

    async def _time_releases(self, opening: str, call: OpenCall) -> None:
        """Ends the open if a release that it waits for outlasts the timeout."""
        engine, timed = self._engine, set[str]()

        def awaited(state: SessionState) -> str | None:
            ours, run = state.opening and state.opening.id == opening, state.run
            return run.id if ours and run and run.phase == "retired" else None

        def giving_up(reader: Reader) -> NoteNotReleased | None:
            run = awaited(reader.state(session, self._name))
            return NoteNotReleased(run) if run and run in timed else None

        while True:
            state = await engine.wait(
                session, self._name, lambda it: awaited(it) not in (None, *timed)
            )
            timed.add(run := awaited(state) or "")
            # This open began the release, so a step that has failed already is not tried again.
            leases = engine.state(cleanup, self._scope).leases
            fresh = [replace(it, failures=0, error="") for it in leases if it.name == run]
            try:
                await finish(engine, self._scope, leases=fresh, timeout=self._timeout)
            except CleanupIncomplete as failure:
                call.cleanup_reason = failure.reason
                await engine.read_and_send(session, self._name, giving_up)

    def _open_error(self, target: str, call: OpenCall, state: SessionState) -> SessionError:
        assert state.outcome is not None and state.run is not None
        run = state.run
        error: SessionError
        match state.outcome.verdict:
            case "cancelled":
                error = OpenCancelled._of(target, call.token.reason)
            case "blocked":
                error = _blocked(target, call.token, run.id)
            case _:
                error = StartFailed._of(target, call.start_error(reopening=False))
        if isinstance(error, OpenFailed):
            error.reopened = run.id if run.live else None
            error.reopen_error = call.start_error(reopening=True)
        return error if run.live else self._with_cleanup(error, run.id, call.cleanup_reason)

    async def _save(self, path: str, state: SessionState, scope: Scope) -> Saved:
        client = self._last
        if client is None or state.run is None or client.run.id != state.run.id:
            raise SaveFailed._of(path, "this process has no results of the session's last run")
        for it in (it for lease in scope.leases for it in lease.resources):
            if it.kind in (DIRECTORY, DOCUMENTS) and f"{path}/".startswith(f"{it.name}/"):
                raise SaveFailed._of(path, f"it is in the run's own {it}")
        return await _save_results(self._engine, client.results, path, self._timeout)

    def _with_cleanup(self, error: SessionError, run: str, reason: str) -> SessionError:
        error._follow(self._engine, self._scope, run, reason)
        if error.__cause__ is None and (client := clients.get(run)):
            error.__cause__ = client.close_error
        return error


def _blocked(target: str, token: CancelToken, run: str) -> SessionError:
    if token.cancelled:
        return OpenCancelled._of(target, token.reason)
    return CloseFailed(f"{target!r} was not opened, since run {run} did not close")


async def _save_results(
    engine: Engine, results: Results, path: str, timeout: float | None
) -> Saved:
    """Writes the file whole or not at all. The draft is leased, so a crash leaves none."""
    folder, name = os.path.dirname(path), uuid.uuid4().hex
    # A scope for each folder: leftovers on a broken disk must not prevent a save to a sound one.
    scope = "session-save/" + hashlib.sha256(f"{this_host()}:{folder}".encode()).hexdigest()[:16]
    drafts = os.path.join(folder, f".durafold-{name}")
    size, failure, reason = 0, None, ""
    try:
        await make_directory(engine, scope, name, drafts)
        size = await trio.to_thread.run_sync(_write_results, results, drafts, path)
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


def _write_results(results: Results, drafts: str, path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        # A rename would put a file in the place of /dev/null, a pipe or a link.
        if not stat.S_ISREG(os.lstat(path).st_mode):
            raise OSError(errno.EEXIST, "it exists, and is not a regular file")
    data = results.encode()
    files.replace(path, os.path.join(drafts, "results"), [data])
    files.sync(os.path.dirname(path))
    return len(data)
