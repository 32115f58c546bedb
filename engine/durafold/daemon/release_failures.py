"""Tells the user why a deploy failed. The output in it is read from disk, and never logged."""

from durafold.machines.process import family
from durafold.machines.process.state import Exit
from durafold.machines.release.vocabulary import Failure
from durafold.system import layout
from durafold.system.captured import Captured

_LAST_LINES = 10
"""Of each stream."""
_LAST_BYTES = 4000


def summary(failure: Failure) -> str:
    who = f"{family.plain(failure.process)} " if failure.process else ""
    return who + (_ending(failure.exit) if failure.exit else failure.what)


def explain(heading: str, failure: Failure) -> str:
    lines = [f"{heading}: {summary(failure)}"]
    if failure.probe:
        lines.append(f"last probe: {failure.probe}")
    if failure.process and failure.generation:
        folder = layout.output_folder(failure.process, failure.generation)
        for stream in layout.STREAMS:
            if last := _last_lines(Captured(folder, stream)):
                lines += [f"last output ({stream}):", *(f"  {line}" for line in last)]
    return "\n".join(lines)


def _ending(exit: Exit) -> str:
    if exit.signal:
        return f"was killed by {exit.signal}"
    return (
        "exited, with an unknown status" if exit.code is None else f"exited with code {exit.code}"
    )


def _last_lines(captured: Captured) -> list[str]:
    data, end = b"", captured.end()
    offset = max(end - _LAST_BYTES, 0)
    while offset < end and (run := captured.read(offset, _LAST_BYTES)).end > offset:
        data, offset = data + run.data, run.end
    return data.decode(errors="replace").expandtabs().splitlines()[-_LAST_LINES:]
