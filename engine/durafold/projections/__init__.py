"""Folds over a log's events, one-off or live, that resume without skipping or repeating.

A run commits when it has caught up, and before that every 0.1 s, or less often if the result is
slow to write. A result may cover many commits of the log, and never part of one. `follow` ends
within a quarter of a second of `stop` being set, once any wait for a server or a lock is over.

- `InFile` rewrites its file whole at each commit, and keeps `PATH.lock` beside it. It stores a
  result as exactly as a state, or refuses it. Two runs may both fold an event, and the file is
  right either way. A built-in projection in a file is rebuilt when its machines' code changes.
- `InSQLite` refuses `commit()`, `executescript()` and `with db:` in the fold, since they would keep
  rows without their position. It raises `LockTimeout` after the connection's `timeout`.
- `InPostgres` is in autocommit mode outside the fold. It waits 2 leases for its turn, and TCP gives
  up a vanished host after 6, where the URL's `lease` is 5 s by default. A suspended process is
  waited for. Its positions go in the first schema of the search path. While `reset` and the fold
  run, schemas that hold a log are off that path, so a table `events` is never the log's. If the
  fold ends the transaction, or catches a statement's error outside a savepoint, the call raises
  `UsageError`.
- The `begin` of another `Keeper` must exclude other runs.

Once `version` has changed, a run of the old version that is still going ends with
`projection_replaced`.
"""

from durafold.log.projections.keepers import InFile, InSQLite, Keeper
from durafold.log.projections.postgres.keeper import InPostgres
from durafold.log.projections.projecting import follow, project
from durafold.log.projections.projection import Projection, ProjectionFailed
from durafold.log.projections.rows import Rows
from durafold.projections.built_in import (
    CleanupRow,
    OwnerRow,
    ProcessRow,
    ReleaseRow,
    TimerRow,
    boxes,
    cleanups,
    effects,
    owners,
    processes,
    releases,
    timers,
)

__all__ = [
    "CleanupRow",
    "InFile",
    "InPostgres",
    "InSQLite",
    "Keeper",
    "OwnerRow",
    "ProcessRow",
    "Projection",
    "ProjectionFailed",
    "ReleaseRow",
    "Rows",
    "TimerRow",
    "boxes",
    "cleanups",
    "effects",
    "follow",
    "owners",
    "processes",
    "project",
    "releases",
    "timers",
]
