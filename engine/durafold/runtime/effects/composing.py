"""The jobs of sends and reactions. Each is one request to the pipeline, and needs no handler."""

import contextlib
import logging
from collections.abc import Mapping

from durafold.core.errors import AttemptFailed, ClaimLost, Error
from durafold.core.handlers import Handler, Retry
from durafold.core.reactions import Reaction
from durafold.core.values import Effect, Tell
from durafold.log.instances import Owed
from durafold.runtime.commit import serving
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.serving import Failure, Work
from durafold.runtime.effects.attempts import Attempts, _printable, _Unrecorded, parking_message
from durafold.runtime.effects.jobs import Job

log = logging.getLogger("durafold")

_AT_ONCE = Retry(delay=0)
_REACTIONS_POOL, _TELLS_POOL = "=reactions", "=to."
"""No user's pool has such a name. Only the processes that have a Tell's target claim it."""


class Composing:
    def __init__(
        self, ledger: Ledger, attempts: Attempts, reactions: Mapping[type[Effect], Reaction]
    ) -> None:
        self.classes = frozenset([Tell, *reactions])
        self._ledger, self._attempts, self._reactions = ledger, attempts, reactions
        self._machines = {it.name for it in ledger.machines}
        self._missed: set[str] = set()
        ledger.view.waits.most = ledger.host.waits_in_memory

    def pool_of(self, effect: Effect) -> str:
        if not isinstance(effect, Tell):
            return _REACTIONS_POOL
        return Handler.ALONE if self._lacks_target(effect) else _TELLS_POOL + effect.machine

    def _lacks_target(self, effect: Effect | None) -> bool:
        return isinstance(effect, Tell) and effect.machine not in self._machines

    def has_work(self, id: str, effect: Effect | None, owed: Owed | None) -> bool:
        """False for an effect that is to have no job here for now."""
        if type(effect) in self._reactions:
            with self._ledger.view.lock:
                return id not in self._ledger.view.waits
        is_visible = owed is not None and owed.retry_at is not None
        return not (is_visible and self._lacks_target(effect))

    def is_done_with(self, job: Job) -> bool:
        """After a run: whether the job goes, though its effect may still be pending."""
        if type(job.effect) not in self.classes:
            return False
        is_given_up = job.claim is not None and not job.claim.valid()
        return (
            is_given_up
            or self._lacks_target(job.effect)
            or not self.has_work(job.id, job.effect, job.owed)
        )

    async def run(self, job: Job) -> None:
        effect, claim = job.effect, job.claim if self._ledger.remote else None
        assert effect is not None
        reaction, commit = self._reactions.get(type(effect)), self._attempts._commit
        work = Work(job.machine, job.name[1], job.id, effect, reaction, claim.fence if claim else 0)
        # The engine has ended or is closing, or the effect is another's.
        with contextlib.suppress(Error, _Unrecorded):
            if isinstance(effect, Tell) and self._lacks_target(effect):
                await commit(None, serving.fail, work, self._miss(effect.machine), _AT_ONCE)
                return
            try:
                failure = await commit(claim, serving.serve, work)
            except ClaimLost:
                raise
            except Error as error:
                failure = await commit(claim, serving.fail, work, error)
            if failure is not None:
                _report(work, failure)

    def _miss(self, machine: str) -> AttemptFailed:
        """It is recorded once for each Tell, so that the wait can be seen from anywhere."""
        problem = f"it waits for a process that has the machine {machine!r} as well as its sender"
        if machine not in self._missed:
            self._missed.add(machine)
            log.warning("a Tell can't be delivered here: %s", problem)
        return AttemptFailed(problem)


def _report(work: Work, failure: Failure) -> None:
    if failure.is_parked:
        log.error(*parking_message(work.name, work.effect, failure.text))
    if not failure.is_parked or failure.error is not None:
        what, why = work.effect.__stored_name__, _printable(failure.text)
        log.warning("%s for %s %r failed: %s", what, *work.name, why, exc_info=failure.error)
