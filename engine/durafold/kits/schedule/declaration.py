"""The command that sets a schedule. It checks itself, so that a mistake shows where it is made."""

from datetime import timedelta
from typing import Literal, get_args

from durafold import Command, UsageError
from durafold.kits.schedule.cron import Cron

Missed = Literal["latest", "all"]


class Declare(Command):
    """Creates or changes a schedule. If it is already so, nothing is written.

    Of the slots that are overdue, as after an outage, `missed="latest"` sends the newest and
    `"all"` sends each in order. A slot that is more than `within` late is skipped.

    That is judged when the slot comes due, so one that then waits for its target is still
    delivered. A schedule that is declared again after `Remove` owes nothing for the time between.
    After a clock that was far ahead is corrected, the next declaration goes on from the present,
    and leaves out the slots that were sent under the wrong clock.
    """

    cron: Cron
    missed: Missed = "latest"
    within: timedelta | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.cron, Cron):
            raise UsageError(
                f'Declare takes a Cron, such as Cron("0 3 * * *", "UTC"), not {self.cron!r}'
            )
        if self.missed not in get_args(Missed):
            raise UsageError(
                f"missed= takes 'latest' or 'all', not {self.missed!r}. To skip missed slots, set "
                "within= to how late one may be"
            )
        if self.within is not None and not (
            isinstance(self.within, timedelta) and self.within >= timedelta(seconds=1)
        ):
            raise UsageError(
                "within= takes a timedelta of a second or more, since every timer is a little "
                f"late, not {self.within!r}"
            )
