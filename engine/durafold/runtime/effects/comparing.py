"""Compares an instance's pending effects with its jobs, and makes, updates and drops those."""

import logging

import trio

from durafold.core.handlers import Handler
from durafold.core.machine import AnyMachine
from durafold.core.values import Effect, Timer
from durafold.log.instances import MANY, Instance, Owed
from durafold.log.revisions import FIRST
from durafold.log.table.rows import queue_of
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.effects.attempts import Attempts
from durafold.runtime.effects.backlog import Backlog
from durafold.runtime.effects.board import Board
from durafold.runtime.effects.composing import Composing
from durafold.runtime.effects.handlers import choose
from durafold.runtime.effects.jobs import Job
from durafold.runtime.effects.upgrading import Upgrading
from durafold.runtime.front_ends.neighbours import Neighbours
from durafold.runtime.reads import Reads
from durafold.runtime.server.intake import Intake
from durafold.runtime.telemetry.fields import about

log = logging.getLogger("durafold")

_WAITING = ("delayed", "queued", "suspected", "held")

_ASK_AGAIN_SECONDS = 1.0
"""Between looks at the effects that every handler's `pool` declined."""

_MOST_DECLINED, _ASK_ALL_SECONDS = 10_000, 60.0
"""Of more instances than that, the rest are looked at less often, through the table."""


class Comparer:
    def __init__(
        self,
        ledger: Ledger,
        reads: Reads,
        board: Board,
        attempts: Attempts,
        neighbours: Neighbours,
        composing: Composing,
    ) -> None:
        self.backlog = (Intake if ledger.remote else Backlog)(
            ledger, reads, board.jobs, self._look_at, self._release, board.is_busy
        )
        self.upgrading = Upgrading(ledger, self.backlog.start_over)
        self._ledger, self._board, self._attempts = ledger, board, attempts
        self._neighbours, self._composing = neighbours, composing
        self._declined: dict[Name, set[Effect]] = {}
        self._unlisted: set[str] = set()
        """The machines that have more declined effects than are listed."""
        self._listed_at = self._asked_at = trio.current_time()

    def compare(self, name: Name) -> None:
        view, backlog = self._ledger.view, self.backlog
        if view.crowds and self._compare_changes(name):
            return
        with view.lock:
            table = view.fold.tables[name[0]]
            machine, instance = table.machine, table.instances.get(name[1])
            assert machine is not None
            if instance is None and not view.fold.has(name):
                backlog.fetch_later(name)
                return
            instance = instance or Instance(machine.state())
            owed, verdict = instance.owed or {}, self.upgrading.judge(machine, name, instance)
            wanted: dict[str, tuple[Effect | None, Owed | None]] = {
                id: (it, owed[id]) for it, id in verdict.runnable.items() if not owed[id].parked
            }
            finishing = set(verdict.may_finish)
            if verdict.amends:
                wanted[""] = (None, None)
            self._declined.pop(name, None)
            if crowd := view.crowds.get(name):
                is_own = instance.revision == self._ledger.ranks.numbers[name[0]]
                is_plain = is_own and not instance.extra and not verdict.amends
                if is_plain and len(verdict.runnable) == len(owed) >= MANY:
                    crowd.effects = {id: it for it, id in verdict.runnable.items()}
                else:
                    crowd = None
                    del view.crowds[name]
            last_seq = trace.seq if (trace := view.fold.trace(name)) else 0
            if not wanted and name not in self._board.jobs:
                backlog.compared(name, last_seq, {})
                return
            jobs = self._board.jobs.setdefault(name, {})  # From here on it stays in memory.
        is_urgent = crowd is not None or name in self._board.lending.awaited
        turn = backlog.turn_of(name, jobs, wanted, is_urgent) if backlog.is_paging else None
        for id in [id for id in jobs if id not in wanted]:
            if not (id in finishing and jobs[id].phase == "running"):
                self._board.drop(jobs.pop(id))
        for id, (effect, record) in wanted.items():
            if turn is None or record is None or queue_of(record) in turn:
                self._want(machine, name, id, effect, record, last_seq)
        if not jobs:
            del self._board.jobs[name]
        backlog.compared(name, last_seq, jobs)
        if turn is not None and crowd is not None:
            backlog.exempt(name)
        elif turn is not None:
            backlog.follow(name, turn)
        elif len(self._board.jobs) > backlog.most:
            backlog.begin_paging()

    def _compare_changes(self, name: Name) -> bool:
        """False if the whole instance has to be compared."""
        view = self._ledger.view
        with view.lock:
            if (crowd := view.crowds.get(name)) is None or (effects := crowd.effects) is None:
                return False
            table, trace = view.fold.tables[name[0]], view.fold.trace(name)
            owed = table.instances[name[1]].owed or {}
            changes = [(id, effects.get(id), owed.get(id)) for id in crowd.changed]
            view.crowds.doubt(name)
            for id, _, record in changes:
                if record is None:
                    self._declined.get(name, set()).discard(effects.pop(id, None))
            if len(owed) < MANY or len(effects) != len(owed) or not (trace and table.machine):
                return False
            crowd.effects, last_seq, jobs = (
                effects,
                trace.seq,
                self._board.jobs.setdefault(name, {}),
            )
        for id, effect, record in changes:
            if record is not None and not record.parked:
                self._want(table.machine, name, id, effect, record, last_seq)
            elif id in jobs:
                self._board.drop(jobs.pop(id))
        if not jobs:
            del self._board.jobs[name]
        self.backlog.compared(name, last_seq, jobs)
        return True

    def _want(
        self,
        machine: AnyMachine,
        name: Name,
        id: str,
        effect: Effect | None,
        record: Owed | None,
        last_seq: int,
    ) -> None:
        """Makes its job, or brings that up to date."""
        if (job := self._board.jobs[name].get(id)) is None:
            if not self._composing.has_work(id, effect, record):
                return
            if (chosen := self._choose(effect)) is None:
                assert effect is not None
                self._decline(name, effect)
                return
            lane, revision = self._board.lane(chosen[0]), record.revision if record else FIRST
            job = Job(machine, name, id, effect, *chosen, lane, revision)
            if not self._ledger.claims.admits(job):
                return
            self._board.add(job)
        if job.phase != "running":
            job.effect = effect  # Fields outside its identity may have changed.
        if changed := job.owed != record:
            job.owed = record
            self._board.delays.reckon(job, last_seq, self._ledger.claims.longest_wait(job))
        if job.phase == "new" or (changed and job.phase in _WAITING):
            self._board.schedule(job)

    def _look_at(self, name: Name) -> None:
        with self._ledger.view.lock:
            self._ledger.view.crowds.doubt(name)
        self.compare(name)
        self._board.bell.ring()

    def _release(self, name: Name, effect: str) -> None:
        if name in self._board.lending.awaited or name in self._ledger.view.crowds:
            return
        for job in [it for it in self._board.jobs.get(name, {}).values() if it.owed]:
            if (
                job.owed
                and queue_of(job.owed) == effect
                and not job.lane.outage.is_soon_let_by(job)
            ):
                self._board.put_off(job)

    def _choose(self, effect: Effect | None) -> tuple[Handler | None, str] | None:
        if effect is None:
            return None, Handler.ALONE  # The log's lock is all that it needs.
        if isinstance(effect, Timer):
            return None, ""
        if type(effect) in self._composing.classes:
            return None, self._composing.pool_of(effect)
        try:
            return choose(self._attempts.handlers[type(effect)], effect, self._neighbours)
        except Exception:
            log.exception(
                "the pool of %s can't be told, so it is not run",
                effect.__stored_name__,
                extra=about(effect=effect.__stored_name__),
            )
            return None

    def pool_of(self, effect: Effect) -> str | None:
        chosen = self._choose(effect)
        return None if chosen is None or chosen[1] == Handler.ALONE else chosen[1]

    def _decline(self, name: Name, effect: Effect) -> None:
        if name in self._declined or len(self._declined) < _MOST_DECLINED:
            self._declined.setdefault(name, set()).add(effect)
        if self._ledger.remote or name not in self._declined:  # A server does not say what is over.
            self._unlisted.add(name[0])

    def ask_pools_again(self) -> None:
        """After each poll."""
        if self._declined and trio.current_time() - self._asked_at >= _ASK_AGAIN_SECONDS:
            self._asked_at = trio.current_time()
            for name, effects in self._declined.items():
                if any(self._choose(effect) for effect in effects):
                    self.backlog.fetch_later(name)
        if self._unlisted and trio.current_time() - self._listed_at >= _ASK_ALL_SECONDS:
            self._listed_at = trio.current_time()
            self._declined = (
                {it: one for it, one in self._declined.items() if it[0] not in self._unlisted}
                if self._ledger.remote
                else self._declined
            )
            while self._unlisted:
                self.backlog.start_over(self._unlisted.pop())
