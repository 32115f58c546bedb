"""Tells the user why a deploy failed. The output in it is read from disk, and never logged."""

from durafold.supervisor import layout
from durafold.supervisor.output.captured import Captured
from durafold.supervisor.release.view import summary
from durafold.supervisor.release.vocabulary import Failure

_LAST_LINES = 10
"""Of each stream."""
_LAST_BYTES = 4000


def explain(heading: str, failure: Failure) -> str:
    lines = [f"{heading}: {summary(failure)}"]
    if failure.probe:
        lines.append(f"last probe: {failure.probe}")
    if failure.process and failure.generation:
        folder = layout.output_folder(failure.process, failure.generation)
        is_cut = False
        for stream in layout.STREAMS:
            if last := _last_lines(Captured(folder, stream)):
                lines += [f"last output ({stream}):", *(f"  {line}" for line in last)]
                is_cut |= len(last) == _LAST_LINES
        if is_cut:
            lines.append(f"`durafold logs {failure.process}` has all of its output")
    return "\n".join(lines)


def _last_lines(captured: Captured) -> list[str]:
    data, end = b"", captured.end()
    offset = max(end - _LAST_BYTES, 0)
    while offset < end and (run := captured.read(offset, _LAST_BYTES)).end > offset:
        data, offset = data + run.data, run.end
    return data.decode(errors="replace").expandtabs().splitlines()[-_LAST_LINES:]
