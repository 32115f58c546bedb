"""Names the silent processes that hold effects of a log in PostgreSQL."""

from durafold.log.postgres.connection import number
from durafold.log.postgres.functions.claims import HAS_LAPSED
from durafold.log.postgres.source import PostgresSource
from durafold.log.table.rows import unseal_names

_SILENT = f"""
    SELECT m.name::json #>> '{{}}', e.name, s.name,
        extract(epoch FROM clock_timestamp() - seen)::bigint
    FROM sessions s JOIN effects e ON e.holder = s.id JOIN table_machines m ON m.id = e.machine
    WHERE seen < clock_timestamp() - interval '2 seconds' AND m.name IS NOT NULL
    AND NOT ({HAS_LAPSED})  -- Any engine may take those over.
    AND s.id % 2 <> 0  -- An even one stands for no process.
"""


def suspended_holders(source: PostgresSource) -> dict[tuple[str, int | str] | None, str]:
    """By machine and key. One that runs is heard from every second."""
    found: dict[tuple[str, int | str] | None, str] = {}
    for machine, sealed, name, age in source._ask((_SILENT,)) if source.database.exists() else ():
        who = name.decode(errors="replace") or "a process"
        found[machine.decode(), unseal_names(sealed)[0][1]] = f"{who} (silent for {number(age)} s)"
    return found
