"""Instances as text."""

from typing import Any

from durafold_projections.status.replication import in_words
from durafold_projections.text.terminal import painter, plain, wants_colour

_COLOURS = {"awake": "green", "asleep": "dim", "moved": "dim"}


def _trouble(replication: dict[str, Any] | None, said: str | None) -> str | None:
    if replication is None or replication["state"] == "ok":
        return None
    return in_words(replication, with_reason=replication["error"] != said)


def instance_line(row: dict[str, Any], width: int = 0) -> str:
    state, get = row["state"], row.get
    details: list[Any] = [
        get("step") != "serving" and (get("step") or "").replace("_", " "),
        get("target") and f"to {row['target']}",
        get("pid") and f"pid {row['pid']}",
        get("txid") and f"transaction {row['txid']}",
        state == "asleep" and get("local_copy") and get("replica") and "local copy kept",
        get("error"),
        _trouble(get("replication"), get("error")),
    ]
    word = painter(wants_colour())(f"{state:<8}", _COLOURS.get(state, "yellow"))
    return (
        f"{plain(row['host']):<{width}}  {word}  {plain(', '.join(filter(None, details)))}".rstrip()
    )
