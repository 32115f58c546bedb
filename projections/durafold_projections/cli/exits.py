"""Each exit and restart, in words, for a plain `up`.

They come from the log, since `status` would miss the quick ones. Events are read as plain JSON,
because a plain `up` outlives upgrades, and so meets events that its own code does not know.
"""

import contextlib
import json
from typing import Any

from durafold import Error, HistoryCompacted
from durafold.log.reading import open_source
from durafold.log.store import Selection
from durafold.supervisor.output import streams
from durafold.supervisor.process import problems
from durafold.supervisor.process.rules import family


class Exits:
    def __init__(self, data_dir: str) -> None:
        """It tells of what happens from this moment on."""
        self._data_dir = data_dir
        self._after = 0
        self._selection: Selection | None = None
        self._shown: set[tuple[str, int]] = set()
        self._ended: set[str] = set()
        with contextlib.suppress(
            Error, OSError
        ):  # There is no log, or `up` will say what is wrong.
            self._after = open_source(data_dir).last_seq()

    def note_shown(self, rows: list[dict[str, Any]]) -> None:
        """The starts that `up` has reported in its table are not told again."""
        self._shown = {(it["key"], it["generation"]) for it in rows if it["pid"] or it["error"]}
        self._ended |= {it["key"] for it in rows if it["state"] == "backoff"}

    def read(self) -> list[str]:
        lines = []
        try:
            if self._selection is None:
                self._selection = open_source(self._data_dir).select(self._after, "process", None)
            for entries in self._selection.chunks():
                for it in entries:
                    self._after = it.seq
                    if not family.is_job(it.key) and (
                        words := self._words(it.key, it.type, json.loads(bytes(it.data)))
                    ):
                        lines.append(f"{it.key} {words}")
        except HistoryCompacted as compacted:
            self._after, self._selection = compacted.first_kept - 1, None
            lines.append("some exits may be missing here: their events have been compacted")
        return lines

    def _words(self, key: str, type: str, data: dict[str, Any]) -> str | None:
        shown = (key, data.get("generation")) in self._shown
        match type, data:
            case "ProcessExited", {"kind": kind, "code": code, "signal": signal}:
                self._ended.add(key)
                cause = data.get("cause")
                why = f": it {_mishap(cause['reason'], cause['detail'])}" if cause else ""
                return _ending(kind, code, signal) + why
            case "OutOfMemory", {"kills": kills, "detail": detail}:
                return problems.describe_kills(kills, detail)
            case "SpawnFailed", {"generation": generation, "error": error} if not shown:
                why = streams.why_not_started(self._data_dir, key, generation)
                return f"did not start: {why or error}"
            case "ProcessUnhealthy", {"ailment": ailment, "detail": detail}:
                return _mishap(ailment, detail)
            case "RestartScheduled", {"delay": delay}:
                self._ended.add(key)
                return f"restarts in {delay:g}s"
            case "GaveUp", _:
                return "has failed, and is not restarted"
            case "ProcessStarted", {"pid": pid, "generation": generation}:
                if key in self._ended:
                    self._ended.remove(key)
                    return f"restarted: pid {pid}, generation {generation}"
                if not shown and not family.is_managed(key):
                    return f"started: pid {pid}, generation {generation}"
        return None


def _mishap(reason: str, detail: str) -> str:
    try:
        return problems.describe(reason, detail)
    except KeyError:  # A later version has recorded it.
        return f"is in trouble ({detail})"


def _ending(kind: str, code: int | None, signal: str | None) -> str:
    if kind == "requested":
        how = signal or (code is not None and f"exit code {code}")
        return f"was stopped ({how})" if how else "was stopped"
    if signal:
        return f"was killed by {signal}"
    return "exited, with an unknown status" if code is None else f"exited with code {code}"
