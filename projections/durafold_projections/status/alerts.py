"""The alerts' lines in `status`."""

from collections.abc import Iterator
from typing import Any

from durafold.words.amounts import counted

_MOST_NAMED = 5


def lines(status: dict[str, Any]) -> Iterator[str]:
    for row in status.get("alerts") or ():
        held = counted(row["undelivered"], "message")
        if status["supervisor"] == "down":
            if row["undelivered"]:
                yield f"alert {row['name']} has {held} to send after the next `up`"
            continue
        if names := [it["name"] for it in row["firing"]]:
            more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
            yield f"alert {row['name']} is firing for {', '.join(names[:_MOST_NAMED])}{more}"
        if row["error"]:
            yield f"warning: alert {row['name']} has {held} that it can't deliver: {row['error']}"
