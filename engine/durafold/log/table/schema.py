"""The SQL tables that make up the table of instances.

What does not depend on code is kept once for each machine. States are kept for each *edition*,
which is one version of the code that builds them, so old and new code never spoil each other's.

A row's `data` says all that is known and has a checksum. The other columns only serve to find it.
"""

import itertools

from durafold.core import limits
from durafold.log.table.database import Dialect

FIELDS = [f"f{n}" for n in range(limits.INDEXED_FIELDS)]

LIVE = 1 << 62
"""The `upto` of a machine on a server, whose rows each commit writes. Then `last` is the `seq` of
its last commit, and the edition `writer` has made all those after `since`."""

OWES, FAILING, PARKED, STRANDED, GONE = 1, 2, 4, 8, 16
"""The bits of an instance's `flags`."""

UNSURE, UNREADABLE = 1, 2
"""A state's `review`, unless it is 0: `pending` differs from the log, or there is no state."""

_TABLES = {
    "table_head": "only_row integer PRIMARY KEY, log {text}, seq bigint, anchor bigint, "
    "checked bigint",
    "table_names": "name {text} PRIMARY KEY",
    "table_machines": "id bigint PRIMARY KEY, name {text}, origin bigint, upto bigint, "
    "proof bigint, revision bigint, writer bigint, since bigint, last bigint",
    "table_editions": "id bigint PRIMARY KEY, machine bigint, digest {text}, upto bigint, "
    "proof bigint, used bigint, sweeper bigint, swept bigint, reviews bigint",
    "table_instances": "machine bigint, key {text}, seq bigint, born bigint, flags integer, "
    "data text, PRIMARY KEY (machine, key)",
    "table_states": "edition bigint, key {text}, seq bigint, listed integer, review integer, "
    "ended bigint, "
    + "".join(f"{it} {{text}}, " for it in FIELDS)
    + "data text, kept text, PRIMARY KEY (edition, key)",
    "table_due": "machine bigint, key {text}, effect {text}, shard integer, due bigint, "
    "name text, PRIMARY KEY (machine, key, effect)",
    "table_receipts": "machine bigint, name {text}, seq bigint, at bigint, data text, "
    "PRIMARY KEY (machine, name)",
    "table_spans": "machine bigint, key {text}, seq bigint, data text, "
    "PRIMARY KEY (machine, key, seq)",
}
NAMES = tuple(_TABLES)

# Each is partial, so that no planner prefers it to the primary key where that is meant.
_INDEXES = {
    "owing": "table_instances (machine, key, flags) WHERE flags > 0 AND flags < 16",
    "trouble": "table_instances (machine, key, flags) WHERE flags > 1 AND flags < 16",
    "gone": "table_instances (machine, key) WHERE flags = 16",
    "review": "table_states (edition, key, review) WHERE review > 0",
    "ended": "table_states (edition, ended, key) WHERE ended IS NOT NULL",
    "due": "table_due (machine, effect, shard, due, key) WHERE shard >= 0",
    "age": "table_receipts (machine, seq) WHERE seq > 0",
    "stretch": "table_spans (machine, seq) WHERE seq > 0",
}


def tables(dialect: Dialect) -> list[str]:
    return [
        *(
            f"CREATE TABLE {name} ({columns.format(text=dialect.text)})"
            for name, columns in _TABLES.items()
        ),
        *(f"CREATE INDEX table_by_{name} ON {what}" for name, what in _INDEXES.items()),
    ]


def field_indexes(count: int) -> list[str]:
    """One for each field, and one for equality on a field in the order of a later one."""
    paths = [it for size in (1, 2) for it in itertools.combinations(FIELDS[:count], size)]
    return [
        f"CREATE INDEX IF NOT EXISTS table_by_{'_'.join(path)} "
        f"ON table_states (edition, {', '.join(path)}, key) "
        f"WHERE {' AND '.join(f'{it} IS NOT NULL' for it in path)}"
        for path in paths
    ]
