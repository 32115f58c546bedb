"""`durafold why`."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

import click

from durafold import Error, UsageError
from durafold.log.reading import open_source
from durafold.runtime.effects.hold_ups import complaint, held_back, holder_of, suspended_holders
from durafold.runtime.front_ends.arguments import check_name
from durafold.supervisor import presence
from durafold.supervisor.control.client import Client
from durafold.supervisor.process.model import process
from durafold_projections.cli.apps import app_option, load_apps, load_reactions, note_unloaded
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.cli.points import POINT
from durafold_projections.history.selecting import Point, end_of_commit, resolve
from durafold_projections.rollout.report import open_revisions
from durafold_projections.terminal import Progress, to_json, wants_colour
from durafold_projections.why.evidence import add_evidence
from durafold_projections.why.explaining import MOMENTS, Inquiry
from durafold_projections.why.explanation import Explanation, Text
from durafold_projections.why.naming import subjects

_OVERDUE_SECONDS = 2.0


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="[MACHINE] NAME")
@click.option("--at", type=POINT, help="Explain the state after this event, or at this time.")
@click.option(
    "-n",
    "moments",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help=f"Show the last N steps, also from before the request [{MOMENTS}, since the request].",
)
@json_option
@app_option
@location_options
def why(
    words: tuple[str, ...],
    at: Point | None,
    moments: int | None,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Say how something came to be as it is.

    NAME is a process, a release, a host, an alert, a box's owner or id, `owner`, or any
    instance's key.
    """
    if len(words) > 2:
        raise UsageError("give one NAME, or a MACHINE and a NAME")
    *machine, name = (check_name("a name", word) for word in words)
    machines, location = load_apps(apps), resolve_data_dir(config_file, data_dir)
    source = open_source(location)
    now = time.time() if at is None else None
    text = Text(wants_colour(), now)
    with Progress("reading") as progress:
        if at is None:
            seq = source.last_seq()
        else:  # Nobody ever saw a state from within a commit, and it may make no sense.
            seq = end_of_commit(source, resolve(source, at, progress=progress))
        opened = open_revisions(source) if at is None else None
        inquiry = Inquiry(source, machines, seq, moments, progress, opened, load_reactions(apps))
        for index, subject in enumerate(subjects(inquiry, name, machine[0] if machine else None)):
            explanation = inquiry.explain(subject)
            _add_the_present(explanation, inquiry, location, now)
            progress.clear()
            lines = [to_json(explanation)] if as_json else text.lines(explanation)
            sys.stdout.write("\n" * bool(index and not as_json) + "\n".join(lines) + "\n")
    note_unloaded(inquiry.unloaded)


def _all(explanation: Explanation) -> Iterator[Explanation]:
    yield explanation
    for other in explanation.related:
        yield from _all(other)


def _add_the_present(top: Explanation, inquiry: Inquiry, location: str, now: float | None) -> None:
    """What the log can't say: output, commands, probes, and whether anybody is at work."""
    is_folder = os.path.isdir(location)
    has_owner = is_folder and sys.platform == "linux" and presence.holder(location, "owner")
    for it in _all(top):
        if it.run and is_folder:
            state = inquiry.states(process).get(it.run.process)
            run = state and state.run
            is_alive = run and not run.over and run.generation.number == it.run.generation
            spec = run.spec if run and run.generation.number == it.run.generation else None
            add_evidence(it.run, spec, location, inquiry.source, it.seq, bool(is_alive and not now))
            if now and has_owner and is_alive:
                it.run.probe = _probe_error(location, it.run.process)
    waits = [wait for it in _all(top) if not (it.stranded or it.waiting) for wait in it.awaiting]
    if now is None or not waits:
        return
    if holders := _holding_up(top, inquiry, now):
        top.notes += (f"Right now {complaint(it)}." for it in holders)
    elif reasons := _held_back(top, inquiry, now):
        top.notes += (f"Right now {it}." for it in reasons)
    elif has_owner:
        return
    elif inquiry.needs_owner:
        top.notes.append(
            "No owner is running here: this is the log's last word, and nothing is tried."
        )
    elif any(it.next_at and it.next_at < now - _OVERDUE_SECONDS for it in waits):
        top.notes.append(
            "That time has passed. Effects and timers run only while a program that has their "
            "handlers has the log open."
        )


def _holding_up(top: Explanation, inquiry: Inquiry, now: float) -> list[str]:
    """The suspended processes that the effects which are due wait for."""
    due = [
        it
        for it in _all(top)
        if any(
            wait.effect and not wait.parked and (wait.next_at or 0) <= now for wait in it.awaiting
        )
    ]
    holders = suspended_holders(inquiry.source) if due else {}
    return sorted(set(filter(None, (holder_of(holders, it.machine, it.key) for it in due))))


def _held_back(top: Explanation, inquiry: Inquiry, now: float) -> list[str]:
    """The rates and the outages that the effects which are due wait for."""
    due = [
        (it.machine, wait.effect)
        for it in _all(top)
        for wait in it.awaiting
        if not wait.parked and (wait.next_at or 0) <= now
    ]
    reasons = held_back(inquiry.source, now) if due else {}
    return sorted({reasons[it] for it in due if it in reasons})


def _probe_error(data_dir: str, key: str) -> str | None:
    """Only the owner knows it, since a probe that is still being tried adds no events."""
    with contextlib.suppress(Error):
        for row in Client(data_dir).ask_once("status", timeout=1.0)["processes"]:
            if row.get("key", row["name"]) == key:
                error: str | None = row["probe_error"]
                return error
    return None
