"""Says which of an instance's effects this engine may run, given the code that others have.

The last revision to take a command for an instance has charge of it, unless it is lower and
higher code leads. Lower code runs none of its effects then, and opens none. Once the higher code
has gone, the leading revision takes charge.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import trio

from durafold.core.errors import Stranded
from durafold.core.machine import AnyMachine
from durafold.log.instances import Instance
from durafold.runtime.commit import matching
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.matching import Code, Standing
from durafold.runtime.commit.pending import Keys
from durafold.runtime.commit.ranks import UNKNOWN
from durafold.runtime.effects.claims import Shard, generation, shard_of
from durafold.runtime.telemetry.fields import about

log = logging.getLogger("durafold")

_LOOK_SECONDS = 0.25
"""Between two looks at who leads, while something waits for that."""

_MOST_LOGGED = 20
"""Of one machine's stranded instances."""

_MOST_WAITING = 10_000
"""Of one machine's instances that are listed. The others are found again in the table."""

_QUIET_SECONDS, _LONGEST_PAUSE = 5.0, 300.0

_Place = tuple[str, str, int | str]
"""A shard, but for its pool: the machine, the generation and the number."""


class Verdict(NamedTuple):
    runnable: Keys
    amends: bool = False
    """Whether the log is to be told something."""
    may_finish: Collection[str] = ()
    """The keys whose attempts go on, though none may start."""


class Upgrading:
    def __init__(self, ledger: Ledger, start_over: Callable[[str], None]) -> None:
        """`start_over` has all of a machine's instances looked at again."""
        self._ledger, self._start_over = ledger, start_over
        self._unlisted: set[str] = set()
        self._waiting: dict[str, dict[str, list[_Place]]] = {}
        """By machine and key, the instances that wait for this code to lead, and their shards."""
        self._places = Counter[_Place]()
        self._looked_at = -_LOOK_SECONDS
        self._settled = False
        self._logged: dict[str, set[str]] = {}
        self._told: dict[Name, tuple[object, int]] = {}
        """For what state of each instance the log was last amended, and how often in a row."""
        self._waits_since: dict[str, float | None] = {}

    def judge(self, machine: AnyMachine, name: Name, instance: Instance) -> Verdict:
        """Needs the view's lock."""
        ledger, ranks, key = self._ledger, self._ledger.ranks, name[1]
        if self._waiting:
            self._stop_waiting(name)
        if not ranks.settled:
            self._wait(name, None)
            return Verdict({})
        number, behind = ranks.numbers[machine.name], machine.name in ranks.behind
        borrowed = number == UNKNOWN and not behind
        code = Code(
            machine, ledger.store.lineage, instance.revision if borrowed else number, borrowed
        )
        found = matching.standing(code, key, instance, ledger.keys.get(name, {}))
        self._note(name, found)
        serves = machine.name in ledger.claims.served
        amends = found.amends and serves
        noted = instance.extra and instance.extra.stranded
        tells = not ranks.guest and found.notice != noted
        own = instance.revision == code.revision
        if behind and (tells or (amends and not own)):
            self._wait(name, instance if found.outranked and serves else None)
            amends, tells = amends and own, False
        if found.plan is None:
            return Verdict({}, tells)
        ledger.remember_keys(name, found.plan.keys)
        if found.outranked:
            return Verdict({}, amends or tells, instance.owed or ())
        runs = serves and not found.stranded and (own or not found.amends)
        return Verdict(found.plan.keys if runs else {}, amends or tells)

    def _note(self, name: Name, found: Standing) -> None:
        """A doubt may end by itself, as when other code finishes the work, so a wait goes on."""
        view, error = self._ledger.view, found.stranded
        if error is None or found.plan is not None:
            view.stuck.pop(name, None)
        else:
            view.stuck[name] = error
            view.fail_watch(name, error)
        if error is not None and not (found.outranked and found.plan):
            self._log(error, found.outranked)

    def _log(self, error: Stranded, is_outranked: bool) -> None:
        keys = self._logged.setdefault(error.machine, set())
        if error.key not in keys and len(keys) < _MOST_LOGGED:
            keys.add(error.key)
            last = ". `durafold doctor` lists any others" if len(keys) == _MOST_LOGGED else ""
            name = error.machine, error.key
            if is_outranked:  # As in any rolling deploy, where there is nothing to correct.
                text = "%s %r is left to the newer code that has moved it on%s"
                log.warning(text, *name, last, extra=about(*name))
            else:
                log.error("%s%s", error, last, exc_info=error.__cause__, extra=about(*name))

    def pause_before_amending(self, name: Name, instance: Instance) -> float:
        """Two engines of one revision can disagree, through their libraries, and must not undo
        each other's notices without end."""
        stage = (instance.version, instance.revision)
        last, times = self._told.pop(name, (None, 0))
        self._told[name] = (stage, times := times + 1 if last == stage else 0)
        if len(self._told) > 10_000:
            del self._told[next(iter(self._told))]
        return 0.0 if times < 4 else min(2.0 ** min(times - 4, 16), _LONGEST_PAUSE)

    def _wait(self, name: Name, outranked: Instance | None) -> None:
        if len(self._waiting.get(name[0], ())) >= _MOST_WAITING:
            self._unlisted.add(name[0])
            return
        revisions = {it.revision for it in ((outranked and outranked.owed) or {}).values()}
        places = [(name[0], generation(it), shard_of(*name)[1]) for it in revisions]
        self._waiting.setdefault(name[0], {})[name[1]] = places
        self._places.update(places)

    def _stop_waiting(self, name: Name) -> None:
        some = self._waiting.get(name[0], {})
        for place in some.pop(name[1], ()):
            self._places[place] -= 1
            if not self._places[place]:
                del self._places[place]
        if not some and name[0] not in self._unlisted:
            self._waiting.pop(name[0], None)

    def wanted_by_higher_code(self, held: Collection[Shard]) -> set[Shard]:
        """An effect stays in the shard of the code that opened it, so that two never run it."""
        replaced = self._ledger.ranks.replaced
        return {
            (name, number)
            for name, number in (held if self._places else ())
            for machine, suffix, place in self._places
            if machine in replaced and place == number and name.partition("+")[0] == machine
            if name.rpartition("~")[2] == suffix[1:] or not (suffix or "~" in name)
        }

    def wants_a_look(self) -> bool:
        """Before each poll."""
        if not self._waiting or trio.current_time() - self._looked_at < _LOOK_SECONDS:
            return False
        self._looked_at = trio.current_time()
        return True

    def follow(self) -> None:
        """After each poll."""
        ranks = self._ledger.ranks
        just_settled, self._settled = ranks.settled and not self._settled, ranks.settled
        for machine, keys in list(self._waiting.items()):
            if just_settled or (ranks.settled and machine not in ranks.behind):
                self._waits_since.pop(machine, None)
                for key in list(keys):
                    self._ledger.view.touch((machine, key))
                if machine in self._unlisted:
                    self._unlisted.remove(machine)
                    self._start_over(machine)
            else:
                self._complain(machine)

    def _complain(self, machine: str) -> None:
        """Once, since without a word the wait would look like a hang."""
        now, ranks = trio.current_time(), self._ledger.ranks
        if machine in ranks.replaced or not any(it[0] == machine for it in self._places):
            self._waits_since.pop(machine, None)
        elif (since := self._waits_since.setdefault(machine, now)) and now - since > _QUIET_SECONDS:
            self._waits_since[machine] = None
            log.warning(
                "effects of %s wait for newer code, which has taken their instances, and of which "
                "no open engine has the handlers. This code runs them once that has gone",
                machine,
            )
