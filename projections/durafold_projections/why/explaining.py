"""Puts an explanation together from the log alone."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from durafold.core import notices
from durafold.core.machine import AnyMachine
from durafold.core.reactions import Reaction
from durafold.log.entry import Entry
from durafold.log.instances import Instance, Owed, stranding
from durafold.log.revisions import Lineage
from durafold.log.store import Source
from durafold.log.table.opening import read_whole
from durafold.runtime.commit.matching import Code, standing
from durafold.supervisor.owner.model import KEY as OWNER
from durafold.words.amounts import counted
from durafold.words.base import Case, Named, Subject, Trouble, Wait, Words
from durafold.words.flows import is_run
from durafold_projections.history.replay import History, built_in
from durafold_projections.history.selecting import Report, select, start_of_latest
from durafold_projections.history.stages import is_crash, lenient_stage
from durafold_projections.history.stored import machine_names
from durafold_projections.rollout.report import OpenRevision, Strand, strand_of, waits_of
from durafold_projections.why import story
from durafold_projections.why.awaiting import Call, follow, reaction_calls
from durafold_projections.why.causes import Moment, Opener, Trail, effect_key, find_openers
from durafold_projections.why.explanation import Explanation, Line, Link, Request
from durafold_projections.words import words_for

MOMENTS = 6
"""Of the chain, besides the request and the last failure."""

_MOST_RELATED = 4
_MOST_LINKS = 8
_MOST_WAITS = 20
_MOST_FOLLOWED = 12
"""Of the instances that sends and reactions lead to, since a chain of them may be endless."""
_MOST_READ_SINGLY = 32


class Inquiry:
    """Answers about a log as it was after event `seq`. Each instance is explained only once."""

    def __init__(
        self,
        source: Source,
        apps: list[AnyMachine],
        seq: int,
        moments: int | None = None,
        progress: Report | None = None,
        opened: list[OpenRevision] | None = None,
        reactions: Sequence[Reaction] = (),
    ) -> None:
        """`opened` are the revisions that have an open engine, if `seq` is the present."""
        self._opened, self._reactions = opened, reactions
        self._instances: dict[Subject, Instance | None] = {}
        self._followed = 0
        self.source, self.seq = source, seq
        self.unloaded: set[str] = set()
        self.needs_owner = False
        """Whether something that was explained is the supervisor's."""
        self._apps, self._moments, self._progress = apps, moments, progress
        self._explained: set[Subject] = set()
        self._openers = functools.cache(lambda id, near: find_openers(source, [id], near))
        self._states: dict[AnyMachine, Mapping[str, Any]] = {}

    def history(self, machine: str | None, key: str | None) -> History:
        source, apps, progress = self.source, self._apps, self._progress
        return History(
            source,
            apps,
            machine,
            key,
            every_effect=True,
            strands=True,
            flows=True,
            progress=progress,
        )

    def machine_named(self, name: str) -> AnyMachine | None:
        """Without --app, that may be a built-in machine whose name a user's has too."""
        return next((it for it in self._apps if it.name == name), None) or built_in(name)

    @functools.cached_property
    def names(self) -> set[str]:
        """Of the log's machines."""
        return machine_names(self.source)

    def states(self, machine: AnyMachine) -> Mapping[str, Any]:
        if machine.name not in self.names:
            return {}
        if machine not in self._states:
            if found := read_whole(self.source, [machine], self.seq, False, True):
                fold = found[0]
            else:
                history = self.history(machine.name, None)
                history.advance(self.seq)
                fold = history.fold
            table = fold.tables.get(machine.name)
            is_ours = table is not None and table.machine is machine
            self._states[machine] = fold.states(machine) if is_ours else {}
        return self._states[machine]

    def state(self, machine: AnyMachine, key: str) -> Any:
        """None if there is no such instance."""
        if machine in self._states or len(self._instances) >= _MOST_READ_SINGLY:
            return self.states(machine).get(key)
        if (found := self._instance(Subject(machine.name, key))) and found.fault:
            raise stranding(machine.name, key, found.fault)
        return found.state if found and found.version else None

    def _instance(self, subject: Subject) -> Instance | None:
        if subject not in self._instances:
            history = self.history(subject.machine, subject.key)
            history.advance(self.seq)
            self._instances[subject] = history.instance(subject.machine, subject.key)
        return self._instances[subject]

    def is_held_up(self, subject: Subject) -> bool:
        found = self._instance(subject)
        return any(it.failures or it.parked for it in ((found and found.owed) or {}).values())

    def explain(self, subject: Subject) -> Explanation:
        self._explained.add(subject)
        history, machine, trail = self._follow(subject, self.seq)
        words = words_for(machine)
        self.unloaded |= history.unloaded
        self.needs_owner |= words.needs_owner
        found = history.instance(subject.machine, subject.key)
        if found is None and trail.erasure is not None:
            return self._erased(subject, trail.erasure)
        if found is not None and found.fault is not None:
            machine, words = None, words_for(None)
        state = history.fold.state(machine, subject.key) if machine else None
        waits = [
            (effect, wait)
            for effect, wait in _waits((found and found.owed) or {}, trail, words)
            if subject.part is None or words.awaits(effect, subject.part, state)
        ]
        calls: dict[str, Call] = {}
        if waits and machine and found:
            reactions = [*self._reactions, *words.reactions()]
            calls = reaction_calls(machine, subject.key, found, history.fold.lineage, reactions)
        awaiting = [
            follow(
                wait,
                effect,
                subject,
                calls.get(wait.idempotency_key),
                self,
                effect.name in words.effects,
            )
            for effect, wait in waits[:_MOST_WAITS]
        ] + [wait for _, wait in waits[_MOST_WAITS:]]
        if (own := words.waits(state, waits)) is not None:
            awaiting = own
        case = Case(subject, state, trail.stage, trail.totals[0], _trouble(trail), awaiting, self)
        chain = self._chain(trail, words)
        if words.needs_owner and subject.machine != "owner":
            chain = self._with_crashes(chain)
        asked = self._request(trail.turn)
        notes = list(words.hints(case))
        if trail.erasure is not None:
            notes.append(
                f"An earlier instance with this key was erased at event {trail.erasure.seq}."
            )
        elif asked is None and history.first > 1:
            notes.append(f"What led to this was compacted away: the log begins at {history.first}.")
        if len(awaiting) > _MOST_WAITS:
            notes.append(f"It waits for {counted(len(awaiting) - _MOST_WAITS, 'more effect')}.")
        explanation = Explanation(
            subject.machine,
            subject.key,
            subject.part,
            self.seq,
            trail.stage if machine else None,
            f"{words.title(subject)} {words.summary(case)}",
            asked,
            chain,
            awaiting[:_MOST_WAITS],
            words.run(case),
            notes,
        )
        if found is not None:
            self._add_upgrade(explanation, words.title(subject), found, history.fold.lineage)
        phrased = [wait for wait in awaiting if wait.effect in words.effects]
        for other in list(words.related(case)) or self._read_by(phrased):
            if other not in self._explained and len(explanation.related) < _MOST_RELATED:
                explanation.related.append(self.explain(other))
        self._add_the_awaited(
            explanation, [wait for wait in awaiting if wait.effect not in words.effects]
        )
        if (child := self._failed_child(state, trail)) and child not in self._explained:
            self._followed += 1
            explanation.related.append(self.explain(child))
        return explanation

    def _failed_child(self, state: Any, trail: Trail) -> Subject | None:
        """Of a flow that a child's failure has ended: the last that failed."""
        if not (is_run(state) and state.failure and state.failure.step):
            return None
        if (moment := trail.last_failed_child) is None or self._followed == _MOST_FOLLOWED:
            return None
        id = effect_key(moment.cause) or ""
        opener = self._openers(id, moment.seq).get(id)
        if opener is None or opener.machine != state.failure.step:
            return None
        return Subject(opener.machine, opener.key)

    def _read_by(self, waits: list[Wait]) -> Iterator[Subject]:
        """What a built-in machine's reactions have read, less what is at rest."""
        for read in (read for wait in waits for read in wait.instances):
            if read.key is not None:
                found = self._instance(other := Subject(read.machine, read.key))
                if found is not None and found.owed:
                    yield other

    def _add_the_awaited(self, it: Explanation, waits: list[Wait]) -> None:
        for one in dict.fromkeys(one for wait in waits for one in wait.instances):
            if one.key is None or len(it.related) >= _MOST_RELATED:
                continue
            other, title = Subject(one.machine, one.key), f"{one.machine} {one.key}"
            if other in self._explained:
                if (one.machine, one.key) != (it.machine, it.key):
                    it.notes.append(f"It waits for {title}, which is explained above.")
            elif self._followed == _MOST_FOLLOWED:
                it.notes.append(f"It goes on with {title}, which is not followed here.")
            elif self._instance(other) is None:
                it.notes.append(f"There is no {title} yet.")
            else:
                self._followed += 1
                it.related.append(self.explain(other))

    def _erased(self, subject: Subject, last: Entry) -> Explanation:
        """It tells nothing of the instance, even where the scrub has yet to take that."""
        name, key, _ = subject
        if last.type != notices.ERASED:
            chunks = select(self.source, name, key, after=last.seq)
            last = next((it for some in chunks for it in some if it.type == notices.ERASED), last)
        summary = f"{name} {key} was erased" + " later, with this history" * (last.seq > self.seq)
        asked = Request(last.seq, last.at / 1e6, last.command or "erase", last.cause, ())
        chain = [Line(last.seq, last.at / 1e6, (last.type,), "it was erased")]
        it = Explanation(name, key, None, self.seq, None, summary, asked, chain, [], erased=True)
        if (erasing := self.source.erasing()) is not None and erasing.after < last.seq:
            it.notes.append(
                "Its events have yet to be scrubbed from the log: `durafold erase --finish` does "
                "that now."
            )
        return it

    def _add_upgrade(self, it: Explanation, title: str, found: Instance, lineage: Lineage) -> None:
        """What a change of code has done to the instance, or would do with the code of --app."""
        it.stranded = strand_of(it.machine, it.key, found)
        app = next((app for app in self._apps if app.name == it.machine), None)
        if it.stranded is None and app is not None:
            code = Code(app, lineage, lineage.next(app, 0).number)
            if error := standing(code, it.key, found, {}).stranded:
                it.stranded = Strand(it.machine, it.key, error.reason, error.problem, None)
        if (strand := it.stranded) is not None:
            whose = f"revision {strand.revision}" if strand.revision else "this code"
            it.summary = f"{title} is stranded for {whose}: {strand.problem}"
            it.notes.append(f"Its commands fail there, and its effects wait. {strand.advice}.")
        if self._opened is not None:
            it.waiting = waits_of(it.machine, it.key, found, lineage, self._opened)
            it.notes += (f"It {wait.words}." for wait in it.waiting)
        if aside := sorted(
            {it.effect for it in found.extra.withdrawn.values()} if found.extra else ()
        ):
            it.notes.append(
                f"Withdrawn by a change of code, with the key kept: {', '.join(aside)}."
            )

    def _follow(self, subject: Subject, until: int) -> tuple[History, AnyMachine | None, Trail]:
        name, key, part = subject
        history = self.history(name, key)
        table = history.fold.tables.get(name)
        machine = table.machine if table else self._machine_of_first_event(subject)
        stage, concerns = lenient_stage(machine) if machine else lambda state: "", None
        if part is not None:
            stage = functools.partial(words_for(machine).stage_of_part, part=part)
            concerns = functools.partial(words_for(machine).concerns, part=part)
        trail = Trail(stage, concerns, self._moments or MOMENTS, words_for(machine).requests)
        start = history.instance(name, key) or Instance(machine.state() if machine else None)
        trail.follow(start, history.steps(until))
        return history, machine, trail

    def _machine_of_first_event(self, subject: Subject) -> AnyMachine | None:
        history = self.history(subject.machine, subject.key)
        first = next((it for it in history.steps(self.seq) if not it.is_gone), None)
        return first.machine if first else self.machine_named(subject.machine)

    def _chain(self, trail: Trail, words: Words) -> list[Line]:
        moments = story.told_moments(trail, everything=self._moments is not None)
        foreign = {key: it.seq for it in moments if not it.effect and (key := effect_key(it.cause))}
        openers: dict[str, Opener] = {}
        for id, seq in foreign.items():  # Each on its own, since they may be far apart.
            openers |= self._openers(id, seq)

        def sender(moment: Moment) -> str:
            if (key := effect_key(moment.cause)) is None:
                return moment.cause or moment.command
            if (opener := openers.get(key)) is None:
                return "by another instance's effect"
            return f"by {self._naming(opener)}"

        return list(story.lines(moments, words, sender))

    def _naming(self, opener: Opener) -> str:
        subject = Subject(opener.machine, opener.key)
        machine = self.machine_named(opener.machine) or self._machine_of_first_event(subject)
        return words_for(machine).actor(subject, opener.effect)

    def _with_crashes(self, chain: list[Line]) -> list[Line]:
        """Adds the last few crashes of the owner since the chain began."""
        if not chain or (start := chain[0].seq) is None:
            return chain
        source, until = self.source, self.seq
        after = start_of_latest(
            source, 3, "owner", OWNER, wanted=is_crash, after=start, until=until
        )
        chunks = select(source, "owner", OWNER, after=after, until=until)
        for entry in (it for entries in chunks for it in entries if is_crash(it)):
            text = f"(the owner, pid {Named('', bytes(entry.data)).data['pid']}, had crashed)"
            later = (at for at, it in enumerate(chain) if it.seq and it.seq > entry.seq)
            line = Line(entry.seq, entry.at / 1e6, (entry.type,), text)
            chain.insert(next(later, len(chain)), line)
        return chain

    def _request(self, turn: Moment | None) -> Request | None:
        """Goes from instance to instance, until a cause is not an effect."""
        root, through = turn.root if turn else None, list[Link]()
        while root is not None and (key := effect_key(root.cause)) and len(through) < _MOST_LINKS:
            if (opener := self._openers(key, root.seq).get(key)) is None:
                break
            trail = self._follow(Subject(opener.machine, opener.key), opener.seq)[2]
            if key not in trail.pending:  # It has been erased meanwhile.
                break
            text = self._naming(opener)
            through.insert(0, Link(opener.machine, opener.key, opener.effect.name, text))
            root = trail.pending[key].root
        if root is None:
            return None
        return Request(root.seq, root.at, root.command, root.cause, tuple(through))


def _trouble(trail: Trail) -> Trouble | None:
    """The last failure, if it came after the request that is being explained."""
    last, root = trail.last_trouble, trail.turn.root if trail.turn else None
    if last is None or (root is not None and last.seq < root.seq):
        return None
    return Trouble(last.events[0], last.effect)


def _waits(owed: dict[str, Owed], trail: Trail, words: Words) -> Iterator[tuple[Named, Wait]]:
    """Those that have failed come first."""
    for id, it in sorted(owed.items(), key=lambda item: not (item[1].failures or item[1].parked)):
        effect, since, _ = trail.pending[id]
        due = effect.data["at"] if it.effect == "Timer" and not it.failures else it.retry_at
        text, error = words.effect(effect), it.error or None
        yield effect, Wait(it.effect, id, text, since, it.failures, error, due, it.parked)
