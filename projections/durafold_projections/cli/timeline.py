"""`durafold replay --html FILE`."""

import os

from durafold import MachineFault, UnreadableEvent, UsageError
from durafold.core.machine import AnyMachine
from durafold.log.store import Source
from durafold.words.amounts import counted
from durafold_projections.cli.apps import note_unloaded, unmatched
from durafold_projections.cli.files import is_stream, writing
from durafold_projections.terminal import Progress, plain, to_json
from durafold_projections.timeline import lanes as view
from durafold_projections.timeline.page import Page


def write_timeline(
    source: Source,
    machines: list[AnyMachine],
    file: str,
    *,
    machine: str | None = None,
    key: str | None = None,
    until: int | None = None,
    as_json: bool = False,
) -> None:
    """If an event can't be replayed, the page is written up to it before the error is raised."""
    if not os.path.basename(file) or os.path.isdir(file):
        raise UsageError(f"--html {file!r}: give a file's name, such as timeline.html")
    failure, reports = None, not is_stream(file)
    with Progress("drawing") as progress, writing(file) as output:
        timeline = view.Timeline(source, machines, machine, key, until, progress)
        page = Page(output)
        try:
            for record in timeline:
                page.add(record)
        except (MachineFault, UnreadableEvent) as error:
            failure = error
        if failure is None and not timeline.stages and (machine, key) != (None, None):
            raise UsageError(f"{unmatched(timeline.history, machine, key)}, so no page is written")
        notes = _notes(timeline, failure)
        for note in notes:
            page.note(note)
        page.finish()
    events, lanes = timeline.events, len(timeline.stages)
    if reports and as_json:
        name = os.fsencode(file).decode(errors="replace")
        print(to_json({"file": name, "events": events, "instances": lanes, "notes": notes}))
    elif reports:
        latest = "the latest " if timeline.is_cut else ""
        what = f"{counted(events, 'event')} of {counted(lanes, 'instance')}"
        print(f"wrote {plain(file)}: {latest}{what}")
    note_unloaded(timeline.history.unloaded)
    if failure is not None:
        raise failure


def _notes(timeline: view.Timeline, failure: Exception | None) -> list[str]:
    notes, history = [], timeline.history
    if failure is not None:
        notes.append(plain(f"The replay ends here: {failure}"))
    if timeline.is_cut:
        notes.append(
            f"These are the latest {view.MOST_EVENTS:,} events. "
            "For earlier ones, give --at, --machine or --key."
        )
    elif history.first > 1:
        notes.append(f"The events before {history.first:,} were compacted away.")
    if history.unloaded:
        names = ", ".join(sorted(history.unloaded))
        notes.append(f"For the states of {names}, give --app MODULE:ATTR.")
    return notes
