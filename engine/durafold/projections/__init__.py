"""Folds over a log's events, one-off or live, that resume without skipping or repeating."""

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
