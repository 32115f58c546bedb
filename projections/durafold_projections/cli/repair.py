"""`durafold repair`."""

import contextlib
import itertools
from collections.abc import Iterator

import click
import msgspec

from durafold import CorruptLog, UsageError
from durafold.log.file import repair as repairing
from durafold.log.location import is_url, shown
from durafold.log.reading import locate
from durafold.log.revisions import Revision
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.history.text import EventLines, event_json
from durafold_projections.terminal import plain, to_json, wants_colour


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would be dropped, and change nothing.")
@json_option
@location_options
def repair(dry_run: bool, as_json: bool, config_file: str | None, data_dir: str | None) -> None:
    """Drop everything from the first damage on, keeping a copy.

    Acknowledged events are lost, so prefer a backup. Nothing may have the log open.

    A lost list of revisions is filled with placeholders, so that the next code to open the log
    outranks them all. That loss goes unnoticed if the events name only revision 1, since a sound
    log may have no list.
    """
    location = resolve_data_dir(config_file, data_dir)
    if is_url(location):
        raise UsageError(
            "repair is for a log in a folder. PostgreSQL mends its own tail after a crash. If "
            f"`durafold verify` finds damage in {shown(location)}, restore it from a backup"
        )
    folder = locate(location)
    with contextlib.suppress(CorruptLog):
        folder.chain()  # Says so if there is no log here at all.
    done = repairing.repair(folder, dry_run)
    if as_json:
        print(to_json(_report(done) if done else {"damage": None}))
    else:
        for line in _lines(done, dry_run) if done else ["the log is not damaged: nothing to do"]:
            print(line)


def _illegible(done: repairing.Repair) -> list[tuple[int, int]]:
    known = [done.kept, *(entry.seq for entry in done.legible)]
    return [(a + 1, b - 1) for a, b in itertools.pairwise(known) if b - a > 1]


def _lost(done: repairing.Repair) -> list[dict[str, object]]:
    return [{"machine": it.machine, "revision": it.number} for it in done.placeholders or ()]


def _report(done: repairing.Repair) -> dict[str, object]:
    damage = done.damage
    return {
        "damage": {"file": damage.file, "offset": damage.offset, "problem": damage.problem},
        "last_kept_seq": done.kept,
        "dropped_bytes": done.cuts,
        "dropped_events": [msgspec.Raw(event_json(it, it.data)) for it in done.legible],
        "dropped_unreadable_seqs": _illegible(done),
        "lost_revisions": None if done.placeholders is None else _lost(done),
        "copy": done.copy or None,
    }


def _lines(done: repairing.Repair, dry_run: bool) -> Iterator[str]:
    damage = done.damage
    yield plain(f"damage in {damage.file} at offset {damage.offset}: {damage.problem}")
    if done.cuts:
        yield from _cut_lines(done, dry_run)
    else:
        yield f"{'would keep' if dry_run else 'kept'} every event, up to {done.kept}"
    if done.placeholders is not None:
        yield from _revision_lines(done.placeholders, dry_run)
    yield "nothing was changed" if dry_run else plain(f"the files as they were are in {done.copy}")


def _revision_lines(placeholders: list[Revision], dry_run: bool) -> Iterator[str]:
    yield f"placeholders {'would take' if dry_run else 'took'} the places of the lost revisions:"
    for machine, some in itertools.groupby(placeholders, lambda it: it.machine):
        first, *others = (it.number for it in some)
        which = f"revisions {first} to {others[-1]}" if others else f"revision {first}"
        yield plain(f"  {which} of {machine}")
    yield "their order is lost: if two versions of the code are to run, start the older first"
    yield "first defaults are lost: an event that lacks a field gets the next code's default"


def _cut_lines(done: repairing.Repair, dry_run: bool) -> Iterator[str]:
    kept, dropped = ("would keep", "would drop") if dry_run else ("kept", "dropped")
    yield f"{kept} the events up to {done.kept}, and {dropped} all after it:"
    for cut in done.cuts:
        yield plain(f"  {cut.size:,} bytes of {cut.file}, from offset {cut.offset}")
    for first, last in _illegible(done):
        which = f"event {first}" if first == last else f"events {first} to {last}"
        yield f"  {which}, which can't be read"
    if done.legible:
        yield "  these events, which can still be read:"
        lines = EventLines(wants_colour())
        lines.measure(done.legible)
        for entry in done.legible:
            yield "  " + lines.line(entry, msgspec.json.decode(entry.data))
    else:
        yield f"  no event after {done.kept} can be read, so how many there were is not known"
