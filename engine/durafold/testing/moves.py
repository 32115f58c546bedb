"""Everything that can happen next in a situation."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from durafold.core.errors import AttemptFailed
from durafold.core.messages import Send
from durafold.core.values import Attempt, Effect, Tell, Timer
from durafold.flows.state import FlowState
from durafold.log.instances import Owed
from durafold.runtime.commit import serving
from durafold.runtime.commit.batch import Batch, Name
from durafold.runtime.commit.reading import read_and_send
from durafold.runtime.effects.failures import failure_of, reports
from durafold.runtime.effects.handlers import describe_failure
from durafold.testing import compositions, phrases, runs
from durafold.testing.model import Broken, Commit, Model, raised
from durafold.testing.requests import Asking
from durafold.testing.situations import UNTOUCHED, Committed, Situation, commit, refusals
from durafold.testing.world import Outcome, Scene

FAILURES_TOLD_APART = 2
"""Situations that differ only in failures beyond this many are one, unless a policy counts them."""

_SHORTEST_PAUSE, _SHORT_PAUSE, _LONG_PAUSE = 0.001, 1.0, 400 * 86400.0


class Move(NamedTuple):
    tell: Callable[[], str]
    make: Callable[[], Committed | None]
    """None if the move turns out to be refused."""
    commands: int = 0
    faults: int = 0
    sends: Commit = ()
    """What a handler, a timer or a change sends in it."""
    pauses: int = 0
    rollback: bool = False
    start: tuple[Effect, Attempt] | None = None
    """The attempt that starts in it."""

    @property
    def fair(self) -> bool:
        """Whether it can still happen once users and faults have stopped."""
        return not (self.commands or self.faults or self.rollback)


def moves(model: Model, at: Situation, scene: Scene[Any], wishes: Iterable[Commit]) -> list[Move]:
    """The plainest come first, so that of equally short stories the plainest is told."""
    found = [
        Move(partial(phrases.sent, sends), partial(_send, model, at, sends), commands=1)
        for sends in wishes
    ]
    owing = list(at.owing())
    timers = [it.at for _, it, _, owed in owing if isinstance(it, Timer) and not owed.failures]
    for name, effect, key, owed in owing:
        run = _Run(model, name, effect, key, owed, at)
        if owed.parked:
            found.append(Move(partial(phrases.retried, name), partial(_resume, model, at, name)))
        elif isinstance(effect, Timer):
            firing = run.firing(at, effect, overtakes=any(it < effect.at for it in timers))
            found.append(firing._replace(start=run.start))
        elif model._composes(effect):
            found.append(_serving(model, at, name, effect, key))
        elif key in at.replies:
            found.append(run.arrival(at, at.replies[key]))
        elif type(effect) in model._handlers:
            found += [it._replace(start=run.start) for it in run.attempts(at, scene)]
    for title, outcome, given in model._changes(scene):
        if (sends := model._adapt(given)) is None:
            continue
        changed = at._replace(world=outcome._after(at.world))
        make = partial(_send, model, changed, sends)
        found.append(Move(partial(phrases.changed, title, sends), make, 0, outcome.fault, sends))
    found += [_wait(at, seconds) for seconds in model._waits]
    if at.certain or at.replies:
        restarted = at._replace(certain=frozenset(), replies={})
        found.append(Move(phrases.crashed, partial(_only, restarted), faults=1))
    return found


def pauses(at: Situation) -> list[Move]:
    """For a model that names no `waits`: a moment passes, or as long as no timer comes due."""
    timers = [it.at for _, it, _, owed in at.owing() if isinstance(it, Timer) and not owed.failures]
    room = min(timers, default=math.inf) - at.now
    spans = {min(_SHORT_PAUSE, room / 2), min(_LONG_PAUSE, room - min(_SHORT_PAUSE, room / 2))}
    return [_wait(at, it)._replace(pauses=1) for it in sorted(spans) if it >= _SHORTEST_PAUSE]


def _wait(at: Situation, seconds: float) -> Move:
    later = at._replace(microseconds=at.microseconds + math.ceil(seconds * 1e6))
    return Move(partial(phrases.waited, seconds), partial(_only, later), faults=1)


def identity(model: Model, at: Situation) -> Iterator[object]:
    """The parts of a situation that its future depends on."""
    for name in sorted(at.instances):
        yield name
        state = at.instances[name].state
        yield from runs.identity(state) if isinstance(state, FlowState) else (state,)
    for _, effect, key, owed in at.owing():
        if isinstance(effect, Timer):
            yield bool(owed.failures)
            continue
        handler = model._handlers.get(type(effect)) or model._reactions.get(type(effect))
        is_certain = key in at.certain and not model._composes(effect)
        counted = handler and handler.retry.attempts and owed.failures - owed.forgiven
        told_apart = 0 if type(effect) in model._plain_steps else FAILURES_TOLD_APART
        yield key
        yield min(owed.failures, told_apart), counted, owed.parked, is_certain
        yield key + UNTOUCHED in at.certain
        if reply := at.replies.get(key):
            yield (reply.result,)
    yield at.world


def _only(situation: Situation) -> Committed:
    return Committed(situation, [], [])


def _send(model: Model, at: Situation, sends: Commit) -> Committed | None:
    try:
        return request(model, at, sends)
    except refusals(model):
        return None


def request(model: Model, at: Situation, sends: Commit) -> Committed:
    """A user's. It raises a refusal."""
    if not isinstance(sends, Asking):
        return commit(model, at, lambda batch: batch.send(sends, "", ""))
    it = sends.request
    done = commit(
        model, at, lambda batch: read_and_send(batch, it.machine, it.key, it.function, "", "")
    )
    if done.entries and not model._has_upgrade:
        compositions.check_request(model, it, at.states(), done.entries)
    return done


def _serving(model: Model, at: Situation, name: Name, effect: Effect, key: str) -> Move:
    sends: Commit = ()
    if isinstance(effect, Tell) and (target := model._named.get(effect.machine)) is not None:
        own = model._named[name[0]]
        sends = (Send(target, effect.key, effect.command), Send(own, name[1], effect.then))
    make = partial(serve, model, at, name, effect, key)
    return Move(partial(phrases.served, name, effect), make, sends=sends)


def serve(model: Model, at: Situation, name: Name, effect: Effect, key: str) -> Committed | None:
    """A send or a reaction. None while that waits."""
    if isinstance(effect, Tell) and effect.machine not in model._named:
        if any(effect.machine in it._named for it in model._versions):
            return None
        raise Broken(f"{phrases.effect(effect)} is for a machine that is not among those given")
    reaction = model._reactions.get(type(effect))
    work = serving.Work(model._named[name[0]], name[1], key, effect, reaction, 0)

    def call(batch: Batch) -> None:
        failure = serving.serve(batch, work)
        if failure and failure.error and not isinstance(failure.error, refusals(model)):
            raise failure.error

    if not (done := commit(model, at, call)).entries:
        return None
    compositions.check_ended(effect, key, done.entries)
    if not model._has_upgrade:
        since = (at.instances[name].owed or {})[key].since
        compositions.check_served(model, name, effect, since, at.states(), done.entries)
    return done


def _resume(model: Model, at: Situation, name: Name) -> Committed:
    return commit(model, at, lambda batch: batch.resume(batch.halted(*name), ""))


class _Run:
    """The next attempt at one pending effect."""

    def __init__(
        self, model: Model, name: Name, effect: Effect, key: str, owed: Owed, at: Situation
    ) -> None:
        self._model = model
        self._name = name
        self._effect = effect
        self._key = key
        self._owed = owed
        self._attempt = Attempt(*name, key, owed.failures + 1, key not in at.certain)
        self._untouched = key in at.certain or key + UNTOUCHED in at.certain
        self.start = (effect, self._attempt)

    def firing(self, at: Situation, timer: Timer, overtakes: bool) -> Move:
        """Timers that are all overdue, as after a time without an engine, fire in any order."""
        due = at._replace(microseconds=max(at.microseconds, math.ceil(timer.at * 1e6)))
        sends = (Send(self._model._named[self._name[0]], self._name[1], timer.command),)
        tell = partial(phrases.fired, self._name, timer, due.now - at.now)
        return Move(tell, partial(self._finish, due, sends), 0, overtakes, sends)

    def arrival(self, at: Situation, reply: Outcome) -> Move:
        heard = at._replace(replies={k: it for k, it in at.replies.items() if k != self._key})
        return self._answer(phrases.arrived, heard, reply, faults=0)

    def attempts(self, at: Situation, scene: Scene[Any]) -> Iterator[Move]:
        outcomes = self._model._outcomes(self._effect, self._attempt, scene)
        begun = at._replace(certain=at.certain - {self._key, self._key + UNTOUCHED})
        acted = [(it, begun._replace(world=it._after(at.world))) for it in outcomes]
        for outcome, after in acted:
            yield self._answer(phrases.answered, after, outcome, outcome.fault)
        failure = partial(self._fail, begun, AttemptFailed(phrases.UNREACHED))
        yield Move(partial(phrases.failed, self._effect, self._attempt), failure, faults=1)
        for outcome, after in acted:
            about = (self._effect, self._attempt, outcome)
            if after.world != at.world:  # Otherwise it is the failure above.
                loss = partial(self._fail, after, AttemptFailed(phrases.LOST))
                yield Move(partial(phrases.lost, *about), loss, faults=1 + outcome.fault)
            elif type(self._effect) in self._model._plain_steps:
                continue  # Delaying this reply is the same as running the attempt later.
            held = after._replace(replies={**at.replies, self._key: outcome})
            yield Move(partial(phrases.held, *about), partial(_only, held), 0, 1 + outcome.fault)

    def _answer(
        self, phrase: Callable[..., str], at: Situation, outcome: Outcome, faults: int
    ) -> Move:
        tell = partial(phrase, self._effect, self._attempt, outcome)
        if isinstance(outcome.result, Exception):
            return Move(tell, partial(self._fail, at, outcome.result), 0, faults)
        sends = self._model._adapt(self._model._sends(None, outcome, self._name)) or ()
        return Move(tell, partial(self._finish, at, sends), 0, faults, sends)

    def _finish(self, at: Situation, sends: Commit) -> Committed:
        is_over = False

        def deliver(batch: Batch) -> None:
            nonlocal is_over
            is_over = batch.deliver(self._name, self._key, sends, None)

        try:
            done = commit(self._model, at, deliver)
        except refusals(self._model) as refusal:
            return self._fail(at, AttemptFailed(f"its result was refused: {refusal}"))
        if is_over:
            return done
        failed = self._fail(done.situation, AttemptFailed("its result left the effect pending"))
        return Committed(
            failed.situation, done.entries + failed.entries, done.transitions + failed.transitions
        )

    def _fail(self, at: Situation, error: Exception) -> Committed:
        handler = self._model._handlers.get(type(self._effect))
        failure = failure_of(error, describe_failure(error), handler, self._owed, self._untouched)
        about = (self._name, self._key, failure.text, failure.retry, 0.0)
        if not failure.uncertain:
            at = at._replace(certain=at.certain | {self._key + UNTOUCHED})
        sends: dict[str, Sequence[Send]] = {}
        for hook in failure.hooks(handler, self._effect):
            try:
                report = Outcome(hook.function(*hook.arguments))
            except Exception as fault:
                raise raised(hook.function, fault) from fault
            given = self._model._sends(hook.function, report, self._name)
            sends[hook.name] = self._model._adapt(given) or ()

        def fail(each: Sequence[Send] = (), last: Sequence[Send] = ()) -> Committed:
            return commit(self._model, at, lambda batch: batch.fail(*about, each, last))

        for each, last in reports(sends):
            with contextlib.suppress(*refusals(self._model)):
                return fail(each, last)
        return fail()
