"""Names the suspended process, the rate or the outage that pending effects are waiting for."""

import contextlib
from collections.abc import Iterable
from typing import cast

from durafold.core.errors import StorageError
from durafold.core.messages import PendingEffect
from durafold.core.values import Timer
from durafold.log.file import locks
from durafold.log.file import rates as file_rates
from durafold.log.file.reader import FileSource
from durafold.log.store import Source
from durafold.runtime.effects.claims import ALONE_POOL, Shard, covers

Holders = dict[Shard | None, str]
"""Who has each shard. Under None, who has the log's lock, which every result needs."""


def suspended_holders(source: Source) -> Holders:
    """From any thread. What can't be found out is left out."""
    with contextlib.suppress(OSError, StorageError):
        if isinstance(source, FileSource):
            return {shard: it for shard, it in locks.suspended_holders(source.folder).items()}  # noqa: C416
        from durafold.log.postgres import holders
        from durafold.log.postgres.source import PostgresSource

        return holders.suspended_holders(cast(PostgresSource, source))
    return {}


def held_back(source: Source, now: float) -> dict[tuple[str, str], str]:
    """By machine and class, why running engines keep effects that are due waiting."""
    with contextlib.suppress(OSError, StorageError):
        if isinstance(source, FileSource):
            return file_rates.held_back(source.folder, round(now * 1e6))
        from durafold.log.postgres import rates
        from durafold.log.postgres.source import PostgresSource

        if source.database.exists():
            return rates.held_back(cast(PostgresSource, source)._ask)
    return {}


def holder_of(holders: Holders, machine: str, key: str) -> str | None:
    for shard, holder in holders.items():
        if shard and not shard[0].endswith(ALONE_POOL) and covers(shard, (machine, key)):
            return holder
    return holders.get(None)


def held_up(holders: Holders, pending: Iterable[PendingEffect], now: float) -> dict[str, int]:
    """By holder, how many effects that are due wait for it."""
    counts: dict[str, int] = {}
    for it in pending if holders else ():
        due = it.retry_at or (it.data["at"] if it.effect == Timer.__stored_name__ else 0)
        if not it.parked and due <= now and (holder := holder_of(holders, it.machine, it.key)):
            counts[holder] = counts.get(holder, 0) + 1
    return counts


def complaint(holder: str, count: int | None = None) -> str:
    what = "this instance" if count is None else f"{count:,} effect{'s' * (count != 1)}"
    if holder.endswith(" s)"):  # A server knows only for how long it has been silent.
        return (
            f"{holder} is suspended, cut off or dead, and holds up {what} until its lease runs out"
        )
    return f"{holder} is suspended, and holds up {what}: resume it or end it"
