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
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.serving import Failure, Work
from durafold.runtime.effects.attempts import Attempts, _printable, _Unrecorded, parking_message
from durafold.runtime.effects.jobs import Job
from durafold.runtime.telemetry.fields import about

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

    async def run(self, job: Job, owed: Owed) -> None:
        effect, claim = job.effect, job.claim if self._ledger.remote else None
        assert effect is not None
        reaction, commit = self._reactions.get(type(effect)), self._attempts._commit
        work = Work(job.machine, job.name[1], job.id, effect, reaction, claim.fence if claim else 0)
        # The engine has ended or is closing, or the effect is another's.
        with contextlib.suppress(Error, _Unrecorded):
            if isinstance(effect, Tell) and self._lacks_target(effect):
                await commit(None, serving.fail, work, self._miss(work, effect.machine), _AT_ONCE)
                return
            carrier = self._attempts.carrier(job.name, job.id, owed)
            serve = _serve_traced if carrier else serving.serve
            try:
                failure = await commit(claim, serve, work, carrier=carrier)
            except ClaimLost:
                raise
            except Error as error:
                failure = await commit(claim, serving.fail, work, error)
            if failure:
                _report(work, failure, owed.failures + 1)
                if carrier:
                    carrier.fail(type(failure.error).__name__ if failure.error else "AttemptFailed")
            # A reaction may say "not yet" any number of times, and those spans are dropped.
            if carrier and (failure or carrier.has_written):
                carrier.end(not failure)

    def _miss(self, work: Work, machine: str) -> AttemptFailed:
        """It is recorded once for each Tell, so that the wait can be seen from anywhere."""
        problem = f"it waits for a process that has the machine {machine!r} as well as its sender"
        if machine not in self._missed:
            self._missed.add(machine)
            log.warning(
                "a Tell can't be delivered here: %s",
                problem,
                extra=about(*work.name, Tell.__stored_name__),
            )
        return AttemptFailed(problem)


def _serve_traced(batch: Batch, work: Work) -> Failure | bool:
    """A commit that ends the effect cancels its job, and only a result other than None is still
    handed to that. Without one, the span would be lost."""
    return serving.serve(batch, work) or False


def _report(work: Work, failure: Failure, attempt: int) -> None:
    extra = about(*work.name, work.effect.__stored_name__, attempt)
    if failure.is_parked:
        log.error(*parking_message(work.name, work.effect, failure.text), extra=extra)
    if not failure.is_parked or failure.error is not None:
        what, why = work.effect.__stored_name__, _printable(failure.text)
        log.warning(
            "%s for %s %r failed: %s", what, *work.name, why, exc_info=failure.error, extra=extra
        )
