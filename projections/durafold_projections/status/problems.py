"""What `status` says of a failed probe, the memory limit and the kernel's OOM killer."""

import time
from typing import Any

from durafold.supervisor.process import problems
from durafold.words.amounts import whole_span
from durafold_projections.text.terminal import plain


def is_bare_failure(last_exit: dict[str, Any]) -> bool:
    """Whether its exit status is all that is known of it. Otherwise `notes` tells."""
    return last_exit["kind"] in ("error", "signal") and not last_exit.get("cause")


def notes(row: dict[str, Any]) -> list[str]:
    """The row of an older owner lacks these fields."""
    said = []
    cause = (row["last_exit"] or {}).get("cause")
    # Until the next generation has started, `unhealthy` tells the same.
    if cause and not row["unhealthy"]:
        is_past = row["started_at"] is not None or row["state"] == "starting" or row["error"]
        when = "last time: " if is_past else ""
        said.append(when + problems.describe(cause["reason"], cause["detail"]))
    if kills := row.get("oom_kills"):
        who = "" if kills["generation"] == row["generation"] else "the one before "
        lost = problems.describe_kills(kills["count"], kills["detail"])
        said.append(f"{who}{lost} {whole_span(time.time() - kills['at'])} ago")
    return [plain(it) for it in said]
