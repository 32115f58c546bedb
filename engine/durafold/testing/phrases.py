"""How the explorer and the checker word the steps that they have in common."""

from collections.abc import Callable, Iterable

from durafold.core.annotations import title
from durafold.core.errors import AttemptFailed
from durafold.core.messages import Send
from durafold.core.values import Attempt, Effect, Tell, Timer
from durafold.flows.state import COMMANDS, EndWait
from durafold.flows.steps import StepEffect
from durafold.runtime.commit.batch import Name
from durafold.testing import flow_phrases
from durafold.testing.requests import Asking
from durafold.testing.world import Outcome

UNREACHED = "it did not reach the world"
LOST = "its reply was lost"
REFUSED = "the service refused"
EXHAUSTED = "its attempts ran out"
FAILURES = (UNREACHED, LOST, REFUSED, EXHAUSTED)
ROLLED_BACK = "a rollback: new code stops, old code runs, and rollback_after passes"

_FOR_GOOD = {REFUSED: "is refused for good", EXHAUSTED: "runs out of attempts"}


def instance(name: Name) -> str:
    return f"{name[0]} {name[1]!r}"


def _commands(sends: Iterable[Send]) -> str:
    return " and ".join(
        f"{flow_phrases.command(it.command)} to {instance((it.machine.name, it.key))}"
        for it in sends
    )


def sent(sends: Iterable[Send]) -> str:
    if isinstance(sends, Asking):
        it = sends.request
        return f"read_and_send {title(it.function)} for {instance((it.machine.name, it.key))}"
    return f"send {_commands(sends)}"


def effect(it: Effect) -> str:
    if isinstance(it, Tell):
        return f"Tell({flow_phrases.command(it.command)} to {instance((it.machine, it.key))})"
    if isinstance(it, StepEffect):
        return flow_phrases.call(it.__stored_name__, it.arguments)
    return repr(it)


def served(name: Name, it: Effect) -> str:
    if isinstance(it, Tell) and isinstance(it.then, COMMANDS):
        target = instance((it.machine, it.key))
        return f"{instance(name)} sends {flow_phrases.command(it.command)} to {target}"
    return f"{effect(it)} of {instance(name)} is served"


def changed(title: str, sends: tuple[Send, ...]) -> str:
    return f"in the world: {title}" + (f", which sends {_commands(sends)}" if sends else "")


def waited(seconds: float) -> str:
    return f"{seconds:g} s pass" if seconds < 1e6 else f"{seconds / 86400:g} days pass"


def crashed() -> str:
    return "the engine crashes and restarts"


def retried(name: Name) -> str:
    return f"an operator retries {instance(name)}"


def by(code: str, tell: Callable[[], str]) -> str:
    return f"{code}: {tell()}"


def compared(name: Name) -> str:
    return f"compare the effects that {instance(name)} is owed with its pending"


def settled(name: Name) -> str:
    return f"an operator settles {instance(name)}"


def fired(name: Name, timer: Timer, after: float) -> str:
    pause = f"{waited(round(after, 4))}, and " if after else ""
    does = "fires" if isinstance(timer.command, EndWait) else f"sends {timer.command!r}"
    return f"{pause}a timer of {instance(name)} {does}"


def running(it: Effect, attempt: Attempt) -> str:
    doubt = ", uncertain" if attempt.uncertain else ""
    return (
        f"{effect(it)} of {instance((attempt.machine, attempt.key))} "
        f"(key {attempt.idempotency_key}, attempt {attempt.number}{doubt})"
    )


def _note(outcome: Outcome) -> str:
    return f" ({outcome.note})" if outcome.note else ""


def _reply(outcome: Outcome) -> str:
    result = outcome.result
    if isinstance(result, AttemptFailed) and str(result) in _FOR_GOOD:
        return _FOR_GOOD[str(result)] + _note(outcome)
    if isinstance(result, Exception):
        return f"raises {result!r}{_note(outcome)}"
    if isinstance(result, (list, tuple)) and result:
        return f"returns {_commands(result)}{_note(outcome)}"
    return f"returns {flow_phrases.result(result)}{_note(outcome)}"


def _happens(outcome: Outcome) -> str:
    is_failure = isinstance(outcome.result, AttemptFailed) and str(outcome.result) in _FOR_GOOD
    return _reply(outcome) if is_failure else f"happens{_note(outcome)}"


def answered(effect: Effect, attempt: Attempt, outcome: Outcome) -> str:
    return f"{running(effect, attempt)} {_reply(outcome)}"


def failed(effect: Effect, attempt: Attempt) -> str:
    return f"{running(effect, attempt)} fails without reaching the world"


def lost(effect: Effect, attempt: Attempt, outcome: Outcome) -> str:
    return f"{running(effect, attempt)} {_happens(outcome)}, but its reply is lost"


def held(effect: Effect, attempt: Attempt, outcome: Outcome) -> str:
    return f"{running(effect, attempt)} {_happens(outcome)}, and its reply is delayed"


def arrived(it: Effect, attempt: Attempt, outcome: Outcome) -> str:
    return f"at last, {effect(it)} of {instance((attempt.machine, attempt.key))} {_reply(outcome)}"
