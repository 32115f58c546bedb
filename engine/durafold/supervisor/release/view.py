"""The words in which a release is shown."""

from durafold.supervisor.process.rules import family
from durafold.supervisor.release.vocabulary import Failure, Phase, Release

_STATES: dict[Phase, str] = {"retiring": "draining", "drained": "stopping", "closing": "stopping"}


def state_of(release: Release) -> str:
    if release.failure and not release.turn and release.phase == "stopped":
        return "failed"
    return _STATES.get(release.phase, release.phase)


def summary(failure: Failure) -> str:
    who, exit = f"{family.plain(failure.process)} " if failure.process else "", failure.exit
    if exit is None:
        return who + failure.what
    if exit.signal:
        return f"{who}was killed by {exit.signal}"
    if exit.code is None:
        return f"{who}exited, with an unknown status"
    return f"{who}exited with code {exit.code}"
