"""The contract between the table of instances and the SQL database that keeps it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from durafold.core.errors import StorageError

Statement = tuple[str, *tuple[int | str | bytes | None, ...]]
"""SQL, then the values of $1, $2 and so on."""

Columns = dict[str, type[int] | type[str]]


class TableLost(StorageError):
    """The table no longer has what this process left to it. It has to start over from the log."""


class TableDamaged(TableLost):
    def __init__(self, problem: str) -> None:
        super().__init__(f"the table of instances is damaged, and will be rebuilt: {problem}")


class Dialect(NamedTuple):
    rows: Callable[[str, Columns], str]
    """A subquery of the rows in a parameter, which is a JSON array of arrays."""
    lines: str
    """Aggregates the texts `{}` into one, with a line each."""
    among: str
    """Is true of a value that the subquery `{}` gives, and looks each up in an index."""
    for_each: str
    """Joins `{each}` with the rows `r` of `{table}` that `{where}` finds, by an index."""
    text: str
    """The type of a column that sorts by code point."""
    by_index: str = ""
    """Follows a table's name, where the planner has to be told to use the index `{}`."""
    by_key: str = ""
    """The same for the primary key of `table_states`."""
    end: str = ""
    """Gives the log's last `seq`, where the log is in the same database and its transactions."""
    facts: str = "data"
    """Gives a row of `table_instances`, with all that is kept beside it."""


class Database(Protocol):
    """For any thread. Every error is a StorageError."""

    dialect: Dialect

    def exists(self) -> bool:
        """Cheap. True need not mean that it has rows."""

    def prepare(self, fields: int) -> bool:
        """Create it, for so many indexed fields. False if this log can't have a table yet."""

    def read(self, statement: Statement) -> list[bytes]:
        """Its one row, whose columns are all text, with b"" for NULL."""

    def write(self, statements: Sequence[Statement]) -> list[bytes]:
        """One transaction, with no other writer beside it. Gives the last statement's row.

        A power cut may undo the last transactions, but leaves no part of one.
        """

    def new_id(self) -> int:
        """One that no table of this log has had."""

    def check(self, thoroughly: bool) -> None:
        """Raises TableDamaged. Unless `thoroughly`, a large one is not looked at."""

    def discard(self) -> None:
        """The next `prepare` makes an empty one."""

    def wipe(self) -> None:
        """Make sure that what was deleted is in none of the files that are ours, for good."""

    def close(self) -> None: ...
