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
"""Of the states, as JSON, that one machine keeps for the receipts of repeated command ids."""

FAILURE_CHARACTERS = 2000
"""Of a failed attempt's message; the rest is cut."""
