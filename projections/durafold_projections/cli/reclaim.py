"""`durafold reclaim`.

Each command that it sends names the very process, run or resource that it found, and does nothing
once that is gone. So it may be repeated, and can't touch what a host takes after coming back.

If the host does come back, its old process finds its session closed or in use. Its next `open` or
`close` calls the provider's `close` for the old client, with the documents retained.
"""

import contextlib
import os
from typing import TYPE_CHECKING, Literal, cast

import click
import trio
from msgspec import Struct

from durafold import Engine, Refused, Send, UsageError
from durafold.core.machine import AnyMachine
from durafold.kits.cleanup.model import (
    NoteHolderGone,
    Resource,
    ResourceWrittenOff,
    WriteOff,
    cleanup,
)
from durafold.kits.session.model import NoteCleared, Reclaim, scope_of, session
from durafold.kits.session.reactions import handing_over
from durafold.log.host_id import HOST, HOST_RULE, this_host
from durafold.log.location import is_url
from durafold.log.reading import open_source
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold.words.amounts import counted
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.doctor.hosts import (
    NO_RECORD,
    HeldLease,
    HeldSession,
    Holdings,
    holdings,
    lease_line,
)
from durafold_projections.terminal import plain, to_json

if TYPE_CHECKING:
    from durafold.log.postgres.source import PostgresSource


class _Lease(Struct, frozen=True):
    scope: str
    lease: str
    written_off: tuple[Resource, ...]
    left: tuple[Resource, ...]
    state: Literal["ended", "releasing", "held"]


class _Done(Struct):
    host: str
    sessions: list[str] = []
    leases: list[_Lease] = []


@click.command()
@click.argument("hosts", nargs=-1, required=True, metavar="HOST...")
@click.option("--force", is_flag=True, help="Also if it is still heard from, or is this host.")
@json_option
@location_options
def reclaim(
    hosts: tuple[str, ...],
    force: bool,
    as_json: bool,
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Release what a vanished host holds in a log in PostgreSQL.

    Its sessions are closed, and its directories and process trees count as gone. The rest of its
    leases, such as boxes, is released by whichever engine has the handlers.

    A session's documents can't be retained. In a lease that the host does not hold, only the host's
    own resources are written off.

    It refuses a host that is not silent, and this host, with `host_present`. A log of schema
    version 1 has no record of hosts, so it needs --force, which migrates it.
    """
    if not all(map(HOST.fullmatch, hosts)):
        raise UsageError(f"that is no host's id, as `durafold doctor` lists them: {HOST_RULE}")
    location = resolve_data_dir(config_file, data_dir)
    if not is_url(location):
        raise UsageError(
            "reclaim is for a log in PostgreSQL: give --data-dir its URL. In a folder, any engine "
            "with the handlers releases what a vanished host held"
        )
    with contextlib.closing(cast("PostgresSource", open_source(location))) as source:
        held = holdings(source)  # First: what a host takes once it is back is then not among them.
        if not force:
            _require_silence(source, hosts)
    work = {it: held.get(it, Holdings()) for it in hosts}
    done = [_Done(it) for it in work]
    if any(it in held for it in hosts):
        trio.run(_reclaim, location, work, done, not as_json)
    if as_json:
        print(to_json({"reclaimed": done}))
        return
    for it in done:
        what = f"{counted(len(it.sessions), 'session')} and {counted(len(it.leases), 'lease')}"
        print(f"reclaimed {what} from {it.host}" if it.host in held else f"{it.host} holds nothing")


def _require_silence(source: "PostgresSource", hosts: tuple[str, ...]) -> None:
    from durafold.log.postgres.hosts import last_heard

    if (heard := last_heard(source)) is None:
        raise Refused(
            "host_present",
            f"{NO_RECORD}. With --force it is migrated, which stops the engines of earlier "
            "releases",
        )
    for host in hosts:
        if (last := heard.get(host)) is not None and last.is_present:
            raise Refused(
                "host_present",
                f"{host} was heard from {last.seconds_ago:.1f} s ago, so it may still be using "
                "what it holds: stop its engines and wait a lease, or give --force",
            )
        if host == this_host():
            raise Refused(
                "host_present",
                f"{host} is this host, so its directories and processes would be left behind: "
                "open the log here with the handlers, which release them, or give --force",
            )


async def _reclaim(
    location: str, work: dict[str, Holdings], done: list[_Done], aloud: bool
) -> None:
    """A commit at a time, each told as it is made."""
    machines: list[AnyMachine] = [cleanup] if any(it.leases for it in work.values()) else []
    if any(it.sessions for it in work.values()):
        machines = [cleanup, session]

    def say(line: str) -> None:
        if aloud:
            print(plain(line), flush=True)

    async with open_with(Options(location, machines, run_effects=False, guest=True)) as engine:
        for it in done:
            held = work[it.host]
            cause = f"reclaim of {it.host} by pid {os.getpid()}, uid {os.geteuid()}"
            for one in held.sessions:
                if await _close(engine, one, cause):
                    it.sessions.append(one.name)
                    say(f"session {one.name}: closed")
            for lease in held.leases:
                if now := await _release(engine, lease, cause):
                    it.leases.append(now)
                    say(lease_line(now.scope, now.lease, now.written_off, now.left, now.state))
            for one in held.sessions:  # So that it is erased in time, as after a `close`.
                if one.run and not engine.state(cleanup, scope_of(one.name)).lease(one.run):
                    await engine.send(session, one.name, NoteCleared(one.run), cause=cause)


async def _close(engine: Engine, it: HeldSession, cause: str) -> bool:
    """As the next caller on its own host would have."""
    sends = [Send(session, it.name, Reclaim(it.holder))]
    sends += handing_over(it.name, it.run) if it.run else []
    return bool((await engine.send_all(sends, cause=cause))[0].events)


async def _release(engine: Engine, it: HeldLease, cause: str) -> _Lease | None:
    commands: list[NoteHolderGone | WriteOff] = [WriteOff(it.lease, it.on_host)]
    if it.holder:
        commands.insert(0, NoteHolderGone(it.lease, it.holder))
    receipts = await engine.send_all((Send(cleanup, it.scope, c) for c in commands), cause=cause)
    if not (events := [event for receipt in receipts for event in receipt.events]):
        return None
    gone = tuple(e.resource for e in events if isinstance(e, ResourceWrittenOff))
    if (lease := receipts[-1].state.lease(it.lease)) is None:
        return _Lease(it.scope, it.lease, gone, (), "ended")
    state: Literal["releasing", "held"] = "releasing" if lease.releasing else "held"
    return _Lease(it.scope, it.lease, gone, lease.leftovers, state)
