"""In place of a backlog, on a server: effects come with their claims, so no queue is kept."""

from collections.abc import Mapping
from typing import cast

import trio

from durafold.runtime.commit.batch import Name
from durafold.runtime.effects.backlog import Backlog, Review
from durafold.runtime.effects.jobs import Job
from durafold.runtime.server.claims import ServerClaims

_RESTING = 5
"""Times as long as a review has taken, before the next."""


class Intake(Backlog):
    _rest_until = 0.0

    def begin_paging(self) -> None:
        pass

    def start_over(self, machine: str) -> None:
        if machine in self._ledger.claims.served:
            cast(ServerClaims, self._ledger.claims).reconsider(machine)
        self._reviews.pop(machine, None)
        self._rest_until = 0.0
        self.review(machine)

    def review(self, machine: str) -> bool:
        """False while the last review goes on, and for a while after a long one."""
        if machine in self._reviews or trio.current_time() < self._rest_until:
            return False
        if self._ledger.view.fold.tables[machine].machine is not None:
            self._reviews[machine] = Review()
            self.bell.ring()
        return True

    def go_on(self) -> None:
        """A review waits for the sweep, and only a poll tells that another engine has ended it."""
        if self._reviews:
            self.bell.ring()

    async def _review(self, machine: str) -> None:
        began = trio.current_time()
        await super()._review(machine)
        now = trio.current_time()
        self._rest_until = max(self._rest_until, now) + min(_RESTING * (now - began), 1.0)

    def compared(self, name: Name, seq: int, jobs: Mapping[str, Job]) -> None:
        if name in (claims := cast(ServerClaims, self._ledger.claims)).unseen:
            with self._ledger.view.lock:
                claims.compared(name, seq, jobs)
