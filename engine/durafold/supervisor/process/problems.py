"""What has gone wrong with a process, in the words that `status`, `why` and `up` share."""

from durafold.supervisor.process.state import OomKills, Process, known_kills

AILMENTS = {
    "not_ready": "never got ready",
    "not_live": "failed its liveness probe",
    "memory": "went over its memory limit",
    "not_activated": "failed its activate hook",
    "not_quieted": "failed its quiet hook",
}


def ending(code: int | None, signal: str | None, kind: str) -> str:
    if signal is None and code is None:
        return "ended, and its exit status is unknown"
    how = f"was {'ended' if kind == 'requested' else 'killed'} by {signal}"
    return (how if signal else f"exited with code {code}") + (", as asked" * (kind == "requested"))


def describe(reason: str, detail: str) -> str:
    """What follows "it"."""
    if reason == "oom":
        return f"ran out of memory (OOM kill; {detail})"
    return f"{AILMENTS[reason]} ({detail})"


def describe_kills(count: int, detail: str) -> str:
    return f"lost {count} process{'es' * (count != 1)} to the kernel's OOM killer ({detail})"


def untold_kills(state: Process) -> OomKills | None:
    """Those that the cause of the last exit does not account for."""
    kills, last = state.oom_kills, state.last_exit
    told = kills and last and last.cause and last.cause.reason == "oom"
    is_of_a_living_run = known_kills(state) and state.run and not state.run.over
    return None if told and not is_of_a_living_run else kills
