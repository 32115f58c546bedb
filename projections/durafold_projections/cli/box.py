"""`durafold box ...`. Only the verbs that reach the provider import trio and httpx."""

import logging
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click
import msgspec

from durafold import Handler, Refused, Send, UsageError
from durafold.kits.box import commits, model, view
from durafold.kits.box.names import PREFIX, check_owner, check_prefix
from durafold.kits.box.view import BoxRecord
from durafold.kits.cleanup.model import cleanup
from durafold.log.reading import open_source, read_log
from durafold_projections.cli.options import (
    F,
    json_option,
    location_options,
    resolve_data_dir,
    seconds,
)
from durafold_projections.terminal import plain, terminal_output, to_json

if TYPE_CHECKING:
    from durafold.blocking import Engine
    from durafold.box import Boat, Boxes

Where = str | None
_WIDEST = 48
"""One long name does not push every row out."""


def _verb(function: F) -> F:
    return click.argument("owner")(json_option(location_options(function)))


def _timeout_option(default: str, what: str) -> Callable[[F], F]:
    return click.option(
        "--timeout", default=default, type=seconds, metavar="DURATION", help=f"{what} [{default}]."
    )


def _ttl(text: str) -> float | None:
    return None if text == "never" else seconds(text)


def _boat(size: Any = None, shared: bool = False) -> "Boat":
    from durafold.kits.box.boat.client import Boat

    return Boat.from_env(size=size, shared=shared)


@contextmanager
def _open(
    owner: str,
    where: dict[str, Where],
    boat: "Boat | None" = None,
    *,
    create: bool = False,
    act: bool = True,
    prefix: str = PREFIX,
) -> Iterator["Boxes[Engine]"]:
    """Without `act` nothing that is pending is run, so an operator's verb can't race with it."""
    from durafold.kits.box.boxes import Boxes
    from durafold.kits.box.wiring import only_for_boxes

    check_owner(owner)
    check_prefix(prefix)
    location, boat = resolve_data_dir(**where), boat or _boat()
    with _engine(location, only_for_boxes(boat) if act else (), create) as engine:
        yield Boxes(engine, boat, prefix=prefix)


def _drop(owner: str, where: dict[str, Where], sends: list[Send]) -> view.BoxRecord:
    """Returns the record as it was. This needs no API key, which may be the thing that was lost."""
    check_owner(owner)
    with _engine(resolve_data_dir(**where)) as engine:
        before = engine.state(model.box, owner)
        engine.send_all(sends)
    return view.record_of(owner, before)


@contextmanager
def _engine(
    location: Path | str, handlers: Sequence[Handler] = (), create: bool = False
) -> Iterator["Engine"]:
    from durafold.kits.box.wiring import MACHINES
    from durafold.runtime.front_ends.background import open_blocking_with
    from durafold.runtime.front_ends.wiring import Options

    if not create:
        open_source(location).close()  # An engine would create a log that is missing.
    logging.getLogger("durafold").setLevel(logging.ERROR)  # Failed attempts are in the log.
    options = Options(location, MACHINES, handlers, front_end="blocking", guest=True)
    with open_blocking_with(options) as engine:
        yield engine


def _report(as_json: bool, data: object, *lines: str) -> None:
    print(to_json(data) if as_json else "\n".join(map(plain, lines)))


@click.group()
def box() -> None:
    """Keep one Boat sandbox for each owner.

    The account is that of BOAT_API_KEY, at BOAT_BASE_URL if that is set.

    `list`, `forget` and `resolve --abandon` need no API key. `exec` exits with 0 if the command
    did, and otherwise with 1; its --json has the exit code or the signal.
    """


@box.command()
@_verb
@click.option(
    "--ttl", default="8h", type=_ttl, metavar="DURATION|never", help="Until a new box stops [8h]."
)
@click.option("--size", metavar="small|default|large|xlarge", help="Of a new box.")
@click.option("--shared", is_flag=True, help="Let the paying organization use a new box.")
@click.option("--prefix", default=PREFIX, help=f"Begins a new box's name [{PREFIX}].")
@click.option("--no-desktop", is_flag=True, help="Don't ask for the desktop link.")
@_timeout_option("90s", "How long to wait")
def ensure(
    owner: str,
    ttl: int | None,
    size: str | None,
    shared: bool,
    prefix: str,
    no_desktop: bool,
    timeout: float,
    as_json: bool,
    **where: Where,
) -> None:
    """Get OWNER's box ready, creating it if need be."""
    boat = _boat(size, shared)
    boat.body(ttl)  # Refuses a bad TTL before a log is created.
    with _open(owner, where, boat, create=True, prefix=prefix) as boxes:
        ready = boxes.ensure(owner, ttl_seconds=ttl, desktop=not no_desktop, timeout=timeout)
    headline = f"{owner}: {ready.box_id} is ready" + (" (created)" if ready.created else "")
    _report(as_json, ready, headline, *([f"desktop: {ready.desktop_url}"] * (not no_desktop)))


@box.command("list")
@json_option
@location_options
def list_(as_json: bool, **where: Where) -> None:
    """Show each owner's box, from the log alone."""
    fold = read_log(resolve_data_dir(**where), [model.box, cleanup])
    records = view.records(fold.states(model.box), fold.pending_effects())
    _report(as_json, {"boxes": records}, *record_lines(records))


@box.command("exec")
@_verb
@click.argument("command", nargs=-1, required=True)
@_timeout_option("30s", "How long the command may run")
def exec_(
    owner: str, command: tuple[str, ...], timeout: int, as_json: bool, **where: Where
) -> None:
    """Run COMMAND in OWNER's box, at most once.

    One argument is a line of shell. Several, after --, are a program and its arguments.

    Exit with 0 if the command did, and otherwise with 1; --json has its exit code or signal.
    """
    line = command[0] if len(command) == 1 else shlex.join(command)
    with _open(owner, where) as boxes:
        result = boxes.exec(owner, line, timeout=timeout)
    if as_json:
        print(to_json(result))
    else:
        _write(sys.stdout, result.stdout)
        _write(sys.stderr, result.stderr)
        if result.truncated:
            click.echo("durafold: the provider cut the output short", err=True)
    if result.outcome == "unknown":
        raise Refused(
            "outcome_unknown",
            "the outcome is unknown: the command may have run, and was not sent again. "
            + result.detail,
        )
    if result.outcome == "timed_out":
        raise Refused("command_timed_out", f"the command was ended after {timeout} s")
    if result.exit_code != 0:
        how = "was killed" if result.exit_code is None else f"exited with {result.exit_code}"
        how = f"was killed by {result.signal}" if result.signal else how
        why = ": the box ran out of memory" if result.oom_killed else ""
        raise Refused("command_failed", f"the command {how}{why}")


def _write(stream: TextIO, text: str) -> None:
    text = terminal_output(text) if stream.isatty() else text
    stream.buffer.write(text.encode(errors="replace"))
    stream.flush()


@box.command()
@_verb
@click.argument("box_id")
def adopt(owner: str, box_id: str, as_json: bool, **where: Where) -> None:
    """Make an existing box OWNER's. An earlier one is not deleted."""
    _adopt(owner, box_id, as_json, where)


def _adopt(owner: str, box_id: str, as_json: bool, where: dict[str, Where]) -> None:
    with _open(owner, where, create=True, act=False) as boxes:
        before = boxes.adopt(owner, box_id)
    earlier = None if before.box_id == box_id else before.box_id
    note = [left_behind(before)] if earlier or before.state == "creating" else []
    data = {"owner": owner, "box_id": box_id, "resolved": True, "superseded": earlier}
    _report(as_json, data, f"{owner}: {box_id} is adopted", *note)


@box.command()
@_verb
@click.option("--adopt", "box_id", metavar="BOX_ID", help="This is the box that the create made.")
@click.option("--abandon", is_flag=True, help="Give up the create, or an unconfirmed deletion.")
def resolve(owner: str, box_id: str | None, abandon: bool, as_json: bool, **where: Where) -> None:
    """Settle a create whose outcome can't be learned.

    With no option, show OWNER's record and the boxes that no owner has.
    """
    if box_id is not None and abandon:
        raise UsageError("give --adopt or --abandon, not both")
    if box_id is not None:
        _adopt(owner, box_id, as_json, where)
    elif abandon:
        _abandon(owner, as_json, where)
    else:
        _show_choices(owner, as_json, where)


def _abandon(owner: str, as_json: bool, where: dict[str, Where]) -> None:
    before = _drop(owner, where, commits.abandoning(owner))
    dropped = before.state in ("creating", "naming", "deleting")
    data = {"owner": owner, "box_id": before.box_id, "abandoned": dropped}
    _report(
        as_json, data, f"{owner}: {left_behind(before) if dropped else 'nothing is unresolved'}"
    )


def _show_choices(owner: str, as_json: bool, where: dict[str, Where]) -> None:
    with _open(owner, where, act=False) as boxes:
        unowned = boxes.unowned()
        found = [it for it in boxes.records() if it.owner == owner]
    record = found[0] if found else view.BoxRecord(owner, None, False, "absent")
    lines = [*record_lines([record]), "", "The provider lists no box that is without an owner."]
    if unowned:
        rows = [(it.box_id, it.phase, it.name) for it in unowned]
        lines[-1:] = table([("UNOWNED", "STATE", "NAME"), *rows])
    if record.state == "creating":
        lines += ["", "The list may lag behind. Settle it with --adopt BOX_ID or --abandon."]
    _report(as_json, msgspec.structs.asdict(record) | {"unowned": unowned}, *lines)


@box.command()
@_verb
@_timeout_option("90s", "How long to wait")
def stop(owner: str, timeout: float, as_json: bool, **where: Where) -> None:
    """Stop OWNER's box, keeping its disk."""
    with _open(owner, where) as boxes:
        box_id = boxes.stop(owner, timeout=timeout)
    _report(as_json, {"owner": owner, "box_id": box_id}, f"{owner}: {box_id} is stopped")


@box.command()
@_verb
@_timeout_option("90s", "How long to wait")
def delete(owner: str, timeout: float, as_json: bool, **where: Where) -> None:
    """Delete OWNER's box and its disk, for good."""
    with _open(owner, where) as boxes:
        box_id = boxes.delete(owner, timeout=timeout)
    line = f"{owner}: {box_id} is deleted" if box_id else f"{owner}: there is no box"
    _report(as_json, {"owner": owner, "box_id": box_id}, line)


@box.command()
@_verb
def forget(owner: str, as_json: bool, **where: Where) -> None:
    """Drop the record of OWNER's box, and leave the box."""
    before = _drop(owner, where, commits.forgetting(owner))
    line = left_behind(before) if before.box_id else "there is no box"
    _report(as_json, {"owner": owner, "box_id": before.box_id}, f"{owner}: {line}")


@box.command()
@click.option("--port", default=0, help="On 127.0.0.1 [any free one].")
@click.option(
    "--fault",
    "faults",
    multiple=True,
    metavar="ROUTE:KIND[:TIMES|always]",
    help="Such as create:lose_reply.",
)
@click.option("--trial", is_flag=True, help="Refuse what Boat refuses a trial account.")
@click.option("--delay", default=0.0, metavar="SECONDS", help="To start, stop or delete a box [0].")
@json_option
@location_options
def simulate(
    port: int, faults: tuple[str, ...], trial: bool, delay: float, as_json: bool, **_: Where
) -> None:
    """Serve Boat's API on loopback until interrupted. It runs no command and keeps no file."""
    from durafold.kits.box.boat.faults import Fault
    from durafold.kits.box.boat.simulator import Simulator

    simulator = Simulator(port=port, trial=trial, delay=delay)
    for fault in map(Fault.parse, faults):
        simulator.fail(fault.route, fault.kind, fault.times)
    endings = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)  # Before there are threads, which inherit it.
    with simulator:
        url, key = simulator.base_url, simulator.api_key
        data = {"base_url": url, "api_key": key}
        _report(as_json, data, f"export BOAT_BASE_URL={url} BOAT_API_KEY={key}")
        sys.stdout.flush()
        signal.sigwait(endings)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def record_lines(records: Sequence[BoxRecord]) -> list[str]:
    if not records:
        return ["no owner has a box"]
    rows = [(it.owner, it.box_id or "-", it.state, it.problem or "") for it in records]
    return table([("OWNER", "BOX", "STATE", ""), *rows])


def left_behind(before: BoxRecord) -> str:
    """What an operator should know of a record that was dropped."""
    if before.state == "creating":
        return (
            "the unresolved create is given up. If it made a box, that is not deleted: "
            "`durafold box resolve` lists the boxes that no owner has"
        )
    if before.state == "deleting":
        return f"the deletion of {before.box_id} is given up, unconfirmed"
    return f"{before.box_id} is no longer recorded, and is not deleted"
