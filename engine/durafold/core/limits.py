"""The limits of what can be stored, each named once."""

NAME_CHARACTERS = 1024
"""Of a key, a command id and a cause."""

EVENT_BYTES = 1 << 20
"""Of one event or effect, as JSON."""

NESTING = 64
"""Of the arrays and objects in one event or effect."""

COMMIT_BYTES = 16 << 20
"""Of all that one `send` or `send_all` appends."""

REMEMBERED_STATE_BYTES = 8 << 20
"""Of the states, as JSON, that a machine may keep for repeated command ids, beyond 1 KiB an id."""

INDEXED_FIELDS = 6

SORTED_CHARACTERS = 128
"""Of a key or an indexed text. Those that agree this far come in an arbitrary fixed order."""

PAGE_INSTANCES = 10_000

SET_VALUES = 1000
"""Of one field in a `where`."""

FAILURE_CHARACTERS = 2000
"""Of a failed attempt's message; the rest is cut."""
