"""A message as its receiver gets it: JSON for a webhook, and text and variables for a command."""

import time
from typing import Any, NamedTuple

from durafold.supervisor.alert.vocabulary import Message

MOST_LISTED = 10
"""Of the names in the text."""
MOST_WHY_CHARACTERS = 3000

_LONGEST_NAME = 300
"""In a variable, which Linux limits to 128 KiB."""
_NOUNS = {"deploy": "release ", "task": "the task "}


class Letter(NamedTuple):
    id: str
    kind: str
    status: str
    at: float
    origin: dict[str, str]
    """The `host`, the `folder` of its config, and the `alert`'s name."""
    incidents: list[dict[str, Any]]
    whys: tuple[str, ...] = ()
    """Of the first few incidents."""

    def heading(self) -> str:
        """What is wrong, or well again, with a line for each of the first few names."""
        mark = {"firing": "ALERT", "resolved": "RESOLVED", "test": "TEST"}[self.status]
        lines = [it["summary"] for it in self.incidents[:MOST_LISTED]]
        if more := len(self.incidents[MOST_LISTED:]):
            lines.append(f"and {more} more")
        where = f"{self.origin['host']}:{self.origin['folder']}"
        return _printable(f"{mark} on {where}: ") + "\n".join(map(_printable, lines))

    def _short_why(self) -> str:
        return "\n\n".join(_cut(why, MOST_WHY_CHARACTERS // len(self.whys)) for why in self.whys)

    def text(self) -> str:
        return "\n\n".join(filter(None, (self.heading(), self._short_why()))) + "\n"

    def json(self) -> dict[str, Any]:
        """`text` is in Slack's markup, in which nothing that a process wrote may act."""
        quoted = self._short_why().replace("```", "'''")
        text = self.heading().replace("`", "'") + (f"\n```\n{quoted}\n```" if quoted else "")
        return {
            "text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
            "id": self.id,
            "kind": self.kind,
            "status": self.status,
            "at": self.at,
            **self.origin,
            "incidents": self.incidents,
            "why": "\n\n".join(self.whys) or None,
        }

    def variables(self) -> dict[str, str]:
        names = "\n".join(_printable(it["name"])[:_LONGEST_NAME] for it in self.incidents)
        return {
            "DURAFOLD_ALERT_ID": self.id,
            "DURAFOLD_ALERT_KIND": self.kind,
            "DURAFOLD_ALERT_STATUS": self.status,
            "DURAFOLD_ALERT_NAMES": names,
            "DURAFOLD_ALERT_SUBJECT": self.heading().partition("\n")[0],
            "DURAFOLD_ALERT_TEXT": self.text(),
        }


def letter(message: Message, origin: dict[str, str], whys: tuple[str, ...]) -> Letter:
    is_over = message.status == "resolved"
    incidents = [
        {
            "id": it.id,
            "name": it.name,
            "summary": (
                f"{_NOUNS.get(it.kind, '')}{it.name} {it.outcome}"
                if is_over
                else it.trouble.summary
            ),
            "since": it.since,
            "until": it.until if is_over else None,
        }
        for it in message.incidents
    ]
    return Letter(message.id, message.kind, message.status, message.at, origin, incidents, whys)


def trial(id: str, origin: dict[str, str]) -> Letter:
    now, name = time.time(), origin["alert"]
    summary = f"the alert {name} works, and nothing is wrong"
    incident = {"id": id, "name": name, "summary": summary, "since": now, "until": now}
    return Letter(id, "test", "test", now, origin, [incident])


def _printable(line: str) -> str:
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in line)


def _cut(why: str, most: int) -> str:
    """The summary is at the top, and the last output near the end."""
    if len(why) <= most:
        return why
    head, tail = why[: most // 3], why[-2 * most // 3 :]
    return "\n".join((head.rpartition("\n")[0], "...", tail.partition("\n")[2]))
