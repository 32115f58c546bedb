"""What has gone wrong with a process, in the words that `status`, `why` and `up` share."""

from durafold.supervisor.process.state import Cause, ExitKind, OomKills, Process

OOM_SECONDS = 5.0
"""An exit that is noticed this soon after an OOM kill is put down to it."""

_PHRASES = {
    "not_ready": "never got ready ({})",
    "not_live": "failed its liveness probe ({})",
    "memory": "went over its memory limit ({})",
    "oom": "ran out of memory (OOM kill; {})",
}


def describe(reason: str, detail: str) -> str:
    """What follows "it"."""
    return _PHRASES[reason].format(detail)


def describe_kills(count: int, detail: str) -> str:
    return f"lost {count} process{'es' * (count != 1)} to the kernel's OOM killer ({detail})"


def known_kills(state: Process) -> int:
    """Of the latest generation."""
    kills = state.oom_kills
    return kills.count if kills and kills.generation == state.generation else 0


def untold_kills(state: Process) -> OomKills | None:
    """Those that the cause of the last exit does not account for."""
    kills, last = state.oom_kills, state.last_exit
    told = kills and last and last.cause and last.cause.reason == "oom"
    is_of_a_living_run = known_kills(state) and state.run and not state.run.over
    return None if told and not is_of_a_living_run else kills


def cause_of_exit(state: Process, kind: ExitKind, now: float) -> Cause | None:
    if kind == "requested":
        return Cause(state.fault.ailment, state.fault.detail) if state.fault else None
    # A shell or a master may outlive the victim, and then end with a code of its own.
    kills = state.oom_kills if known_kills(state) and kind != "clean" else None
    return Cause("oom", kills.detail) if kills and now - kills.at <= OOM_SECONDS else None
