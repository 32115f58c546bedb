"""What a supervisor's folder knows of a generation, beside the log: its command and its output.

Either may be missing from a copy. Of a launch spec, the environment is never shown.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.json import decode

from durafold.log.entry import Entry
from durafold.log.store import Source
from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.output.captured import Captured
from durafold.words.base import OutputLine, Run
from durafold_projections.history.selecting import select, start_of_latest

LINES = 10
_MOST_BYTES = 8192
"""Of each stream."""


class Spawn(NamedTuple):
    spec: str
    at: float


def add_evidence(
    run: Run, spec: str | None, data_dir: str, source: Source, seq: int, cut: bool
) -> None:
    """As of event `seq`. With `cut`, what was written after that is left out.

    `spec` is the run's, if the state still has it: its spawn may have been compacted away.
    """
    with contextlib.suppress(OSError, LookupError, TypeError):
        if spec is None and (spawn := spawn_of(run, source, seq)):
            spec = spawn.spec
        fields = files.read_json(os.path.join(data_dir, layout.SPECS, f"{spec}.json"))
        run.command, run.cwd = list(map(_text, fields["argv"])), _text(fields["cwd"])
    last = (
        next(select(source, after=seq - 1, until=seq), None)
        if cut and seq >= source.first_seq()
        else None
    )
    run.output = last_lines(run, data_dir, last[0].at / 1e6 if last else None)


def last_lines(
    run: Run, data_dir: str, until: float | None = None, whole: bool = False
) -> list[OutputLine]:
    """With `whole`, a line whose start is too far back is left out."""
    folder = os.path.join(data_dir, layout.output_folder(run.process, run.generation))
    with contextlib.suppress(OSError):
        streams = (Captured(folder, stream) for stream in layout.STREAMS)
        lines = [it for captured in streams for it in _last(captured, until, whole)]
        return [line for _, line in sorted(lines, key=lambda it: it[0])[-LINES:]]
    return []


def spawn_of(run: Run, source: Source, until: int) -> Spawn | None:
    """What this generation was spawned from, whatever the config has said since."""

    def begins(entry: Entry) -> bool:
        return entry.type == "SpawnBegun" and decode(entry.data)["generation"] == run.generation

    name = ("process", run.process)
    first = source.first_seq() - 1
    after = start_of_latest(source, 1, *name, wanted=begins, after=first, until=until)
    found = next(select(source, *name, after=after, until=min(after + 1, until)), None)
    if not (found and begins(found[0])):
        return None
    return Spawn(decode(found[0].data)["spec"], found[0].at / 1e6)


def _text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _last(
    captured: Captured, until: float | None, whole: bool
) -> Iterator[tuple[float, OutputLine]]:
    later = None if until is None else captured.offset_at(until)
    end = captured.end() if later is None else later
    start = captured.back(end, LINES, floor=max(0, end - _MOST_BYTES))[0]
    if start >= end:
        return
    found = captured.read(start, end - start)
    times, offset = list(captured.times(found.start, found.end)), found.start
    for line in found.data.removesuffix(b"\n").split(b"\n") if found.data else ():
        is_cut = 0 < offset == end - _MOST_BYTES
        offset = min(offset + len(line) + 1, found.end)
        at = next((at for stop, at in times if stop >= offset), 0.0)
        if not (whole and is_cut):
            yield at, OutputLine(captured.stream, line.decode(errors="backslashreplace"))
