"""What callers do with boxes. Written once, for trio, and usable with any front end's engine."""

import contextlib
import functools
import math
import re
import uuid
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from durafold import LimitExceeded, Reader, Refused, Send, UsageError
from durafold.cleanup import CleanupIncomplete
from durafold.kits.box import commits, view
from durafold.kits.box import vocabulary as v
from durafold.kits.box.boat.provider import (
    Adapted,
    ExecResult,
    Provider,
    ProviderError,
    Sighting,
    check_box_id,
)
from durafold.kits.box.calls import BoxError, Call, ask, followed_by, passed_on
from durafold.kits.box.model import OTHER_ACCOUNT, box
from durafold.kits.box.names import PREFIX, box_name, check_owner, check_prefix
from durafold.kits.box.registry import registry
from durafold.kits.box.view import BoxRecord
from durafold.kits.box.wiring import MACHINES
from durafold.kits.cleanup.model import Resource
from durafold.toolkit import AnyEngine, check_seconds, portable_method, trio_side, would_run

TIMEOUT = 90.0
TTL_SECONDS = 8 * 3600
ROLLBACK_SECONDS = 15.0
"""How much longer a failed call waits for its box to be deleted, which goes on regardless."""
LAST_LOOK_SECONDS = 5.0
"""How much longer a stop that ran out of time takes to find out why."""
COMMAND_CHARACTERS = 100_000

E = TypeVar("E", bound=AnyEngine, covariant=True)


class ReadyBox(msgspec.Struct, frozen=True):
    owner: str
    box_id: str
    created: bool
    """Whether this call made it, with no other call involved."""
    desktop_url: str | None
    """A secret, which is not stored, and stops working when the box changes state.
    None if it was not asked for, or the provider has no desktop."""

    def __repr__(self) -> str:
        return f"<ReadyBox {self.box_id} of {self.owner!r}>"


class Boxes(Generic[E]):
    """The boxes of one account, in an engine that was opened with `MACHINES` and `handlers`.

    The methods block if the engine is a blocking one, and are awaited otherwise; `records`, `name`
    and `resource` never wait. `prefix` begins the name of each box that is created.

    `ensure`, `stop`, `delete` and an `exec` that must resume the box are refused if the engine
    lacks this account's handlers. A prefix has 1 to 32 small letters, digits or hyphens.
    While a call runs, the unfinished steps of other owners are carried on too.
    """

    def __init__(self, engine: E, provider: Provider, *, prefix: str = PREFIX) -> None:
        self._given = engine
        self._engine = trio_side(engine)
        self._provider = Adapted(provider)
        self._prefix = check_prefix(prefix)
        for machine in MACHINES:
            self._engine.version(machine, "box")  # Refuses an engine that lacks it.

    @property
    def engine(self) -> E:
        return self._given

    def name(self, owner: str) -> str:
        """What a box that is created for this owner is called at the provider."""
        return box_name(self._prefix, self._engine.log_id, check_owner(owner))

    def resource(self, box_id: str) -> Resource:
        """A box of this account, for a cleanup lease of your own."""
        return Resource(commits.KIND, check_box_id(box_id), self._provider.account)

    @portable_method
    async def ensure(
        self,
        owner: str,
        *,
        ttl_seconds: int | None = TTL_SECONDS,
        desktop: bool = True,
        timeout: float = TIMEOUT,
    ) -> ReadyBox:
        """The owner's box, ready: created, recovered, resumed or replaced as need be.

        A new box stops by itself after `ttl_seconds` (None: never). One that is about to is given
        its whole TTL again. If the call fails after it has created a box that no other call came
        near, that box is deleted.

        That rollback takes up to 15 s more. It spares a box that was recovered, found or adopted,
        and the box of a call that was killed or cancelled. What happens to an existing box depends
        on its state:

        - With less than an hour and less than half of its TTL left, it is renewed. The call
          fails if that is refused.
        - If it is stopped, or its stop keeps failing, it is resumed. If that is refused and it is
          still stopped 2 s later, the call fails. Once its disk has expired, the reason is
          `snapshot_data_expired`, until the box is deleted.
        - If it is in `error`, the call fails until it is deleted. A teammate's private box is
          `forbidden`.
        - If it is cancelled or gone, it is replaced, by the next call if this one made it. A 404 to
          another API key than the recorded one proves nothing, and fails the call. A new key that
          sees the box takes it over.
        """
        provider, call, id = self._provider, self._call(owner, timeout), str(uuid.uuid4())
        order = v.Order(self.name(owner), provider.body(ttl_seconds), provider.key_seconds)
        state = self._engine.state(box, owner)
        if (state.phase, state.account) == ("deleting", provider.account):
            await call.await_deletion()
        await call.open(v.Ensure(id, provider.account, order))
        try:
            box_id = await call.outcome("ready", provider.account)
            question = functools.partial(provider.desktop, box_id)
            link = await ask("the desktop link", question, call.left) if desktop else None
        except BoxError as error:
            raise await self._give_up(owner, id, error) from None
        created = self._engine.state(box, owner).creator == id
        await self._engine.send(box, owner, v.HandOver(box_id))
        return ReadyBox(owner, box_id, created, link)

    @portable_method
    async def exec(self, owner: str, command: str, *, timeout: int = 30) -> ExecResult:
        """Run a shell command in the owner's box, for `timeout` seconds at most, and at most once.

        A stopped box is resumed first, and one that is about to stop by itself is given more time.
        Neither the command nor its output is stored.

        If more time is refused, the command is still sent. No box is created. A lost reply or a 5xx
        gives the outcome `unknown`.
        """
        owner, account = self._known(owner), self._provider.account
        _check_command(command)
        box_id = self._engine.state(box, owner).box_id
        await self._engine.send(box, owner, v.HandOver(box_id))
        await self._put_off_expiry(box_id)
        try:
            return await self._run(box_id, command, timeout)
        except BoxError as error:
            if error.code != "box_not_ready":
                raise
        call = self._call(owner, TIMEOUT)
        await call.open(v.Ensure("", account, None))
        await call.outcome("ready", account)
        await self._engine.send(box, owner, v.HandOver(box_id))
        return await self._run(box_id, command, timeout)

    @portable_method
    async def stop(self, owner: str, *, timeout: float = TIMEOUT) -> str:
        """Stop the owner's box, keeping its disk. Returns its id once it has stopped."""
        call = self._call(self._known(owner), timeout)
        await call.open(v.Stop(self._provider.account))
        try:
            return await call.outcome("stopped", self._provider.account)
        except BoxError as error:
            if error.code == "box_timeout" and (why := await self._why_it_runs(owner)):
                raise BoxError(error.code, f"{call.lateness('stopping the box')}: {why}") from None
            raise

    @portable_method
    async def delete(self, owner: str, *, timeout: float = TIMEOUT) -> str | None:
        """Delete the owner's box for good. Returns its id once it is gone; None if it had none.

        An unresolved create is sent again first, since only its answer tells what to delete. If
        its first attempt never arrived, that makes a box and deletes it at once.

        The deletion is a cleanup lease in the scope `box/OWNER`. Each attempt polls for 15 s, and
        the record ends only when the operation is over and a look-up by id finds no box. The call
        waits until its timeout, or until the lease is parked: after the last attempt, or at once on
        a 401, 402 or 403. Nothing cuts a `Retry-After` short.
        """
        call = self._call(self._known(owner), timeout)
        while (box_id := await self._begin_deletion(call)) is None:
            pass
        if box_id:
            await self._confirm(call, box_id)
        return box_id or None

    @portable_method
    async def adopt(self, owner: str, box_id: str) -> BoxRecord:
        """Make an existing box the owner's. Returns the record as it was. Nothing is deleted.

        It is idempotent, and supersedes the owner's unresolved create or earlier box. It fails with
        `box_taken` if another owner has the box. The box keeps its name, visibility and secrets.
        """
        owner = check_owner(owner)
        if (await self._look(check_box_id(box_id))).phase == "gone":
            raise BoxError("box_gone", f"this account has no box {box_id}")
        adopt = v.Adopt(box_id, self._provider.account)
        return await self._replace(
            owner, lambda states: commits.taking(states, owner, box_id, adopt)
        )

    @portable_method
    async def abandon(self, owner: str) -> BoxRecord:
        """Give up an unresolved create or an unconfirmed deletion. Returns the record as it was."""
        return await self._replace(check_owner(owner), lambda _: commits.abandoning(owner))

    @portable_method
    async def forget(self, owner: str) -> BoxRecord:
        """Drop the record of a resolved box, and leave the box. Returns the record as it was."""
        return await self._replace(check_owner(owner), lambda _: commits.forgetting(owner))

    @portable_method
    async def unowned(self) -> list[Sighting]:
        """The boxes that the provider lists and no owner has. The list may lag behind."""
        listed = await ask("the list", functools.partial(self._provider.search, ""), TIMEOUT)
        return [it for it in listed if commits.owner_of(self._engine, it.box_id) is None]

    def records(self) -> list[BoxRecord]:
        """From the log alone: each owner that has a box, or may have one."""
        return view.records(self._engine.states(box), self._engine.pending_effects())

    def _known(self, owner: str) -> str:
        """Refuses a box's id in place of its owner, for which `delete` would report success."""
        unused = not self._engine.version(box, owner := check_owner(owner))
        if unused and (meant := commits.owner_of(self._engine, owner)):
            raise Refused("no_box", f"{owner} is a box, not an owner: its owner is {meant!r}")
        return owner

    def _call(self, owner: str, timeout: float) -> Call:
        if not 0 < check_seconds("timeout", timeout) < math.inf:
            raise UsageError(f"timeout must be a finite time above 0 seconds, not {timeout!r}")
        if not would_run(self._engine, box, v.Search(self._provider.account, "")):
            raise UsageError(
                "this engine has no handlers for that provider's account, so the call could only "
                "wait: open it with handlers=box.handlers(provider)"
            )
        return Call(self._engine, check_owner(owner), timeout)

    async def _why_it_runs(self, owner: str) -> str:
        if box_id := self._engine.state(box, owner).box_id:
            with contextlib.suppress(BoxError):
                return (await self._look(box_id, LAST_LOOK_SECONDS)).detail
        return ""

    async def _look(self, box_id: str, timeout: float = TIMEOUT) -> Sighting:
        return await ask(box_id, functools.partial(self._provider.look, box_id), timeout)

    async def _put_off_expiry(self, box_id: str) -> None:
        """Or the TTL would cut the command off. If this fails, the command may still get through,
        and if it doesn't, its own error says why."""
        with contextlib.suppress(ProviderError):
            if (await self._provider.look(box_id)).expiring:
                await self._provider.extend(box_id)

    async def _run(self, box_id: str, command: str, timeout: int) -> ExecResult:
        try:
            return await self._provider.run(box_id, command, timeout)
        except ProviderError as error:
            if error.verdict == "unknown":
                return ExecResult("unknown", detail=error.message)
            raise passed_on(error) from None

    async def _replace(self, owner: str, choose: Callable[[Reader], list[Send]]) -> BoxRecord:
        """The record as it was just before the commit."""
        before = v.Box()

        def replacing(reader: Reader) -> list[Send]:
            nonlocal before
            before = reader.state(box, owner)  # The last call is the one that is committed.
            return choose(reader)

        await self._engine.read_and_send(box, owner, replacing)
        return view.record_of(owner, before)

    async def _delete(self, owner: str, command: v.Delete | v.RollBack) -> None:
        deleting = functools.partial(commits.deleting, owner=owner, command=command)
        await self._engine.read_and_send(box, owner, deleting)

    async def _begin_deletion(self, call: Call) -> str | None:
        """The box's id, which is empty if there is no box. None if one is just being supplied."""
        account = self._provider.account
        state = await call.settle_create(account)
        foreign = state.box_id and state.account != account
        if foreign and (await self._look(state.box_id, call.left)).phase == "gone":
            raise BoxError(OTHER_ACCOUNT.code, OTHER_ACCOUNT.message)
        try:
            await self._delete(call.owner, v.Delete(state.box_id, account))
        except Refused as refusal:
            if state.phase == "absent" and call.left:
                return None
            # Another call may have begun the same deletion just now, or even have finished it.
            if not (state.box_id and refusal.code in ("cleanup_pending", "superseded")):
                raise
        return state.box_id

    async def _confirm(self, call: Call, box_id: str) -> None:
        await call.await_deletion()
        if self._engine.state(registry, box_id).gone_for != self._provider.account:
            raise BoxError("superseded", f"another call took over, and {box_id} may still exist")

    async def _give_up(self, owner: str, id: str, error: BoxError) -> BoxError:
        """The error of a failed call, with what has become of the box."""
        call, box_id = self._call(owner, ROLLBACK_SECONDS), self._engine.state(box, owner).box_id
        try:
            await self._delete(owner, v.RollBack(box_id, self._provider.account, id))
        except Refused:
            await self._engine.send(box, owner, v.GiveUp(id))
            if error.code == "box_failed":
                return followed_by(error, "It is kept, with its disk, until `durafold box delete`")
            return error
        try:
            await self._confirm(call, box_id)
        except BoxError as superseded:
            return followed_by(error, f"Its rollback is unconfirmed: {superseded}")
        except CleanupIncomplete as incomplete:
            return followed_by(
                error, f"The new box, {box_id}, is yet to be deleted: {incomplete.reason}"
            )
        return followed_by(error, f"The new box, {box_id}, was deleted")


def _check_command(command: object) -> None:
    """No message repeats the command."""
    if not isinstance(command, str) or not command.strip():
        raise UsageError("a command must be a line of shell, such as 'ls -l'")
    if len(command) > COMMAND_CHARACTERS:
        raise LimitExceeded(
            f"a command has {len(command):,} characters, and the limit is {COMMAND_CHARACTERS:,}"
        )
    if re.search("[\0\ud800-\udfff]", command):
        raise UsageError("a command must be valid Unicode, without a NUL character")
