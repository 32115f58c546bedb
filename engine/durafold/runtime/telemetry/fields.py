"""Gives each record of the `durafold` logger the fields machine, key, effect and attempt.

A filter sets them, since `extra` raises if the application's record factory has taken such a name.
"""

import logging

_FIELDS = ("machine", "key", "effect", "attempt")
_ABOUT = "durafold_about"
_NOTHING = (None,) * len(_FIELDS)

About = dict[str, object]


def about(
    machine: str | None = None,
    key: str | None = None,
    effect: str | None = None,
    attempt: int | None = None,
) -> About:
    """The `extra` of a record."""
    return {_ABOUT: (machine, key, effect, attempt)}


def _add_fields(record: logging.LogRecord) -> bool:
    for name, value in zip(_FIELDS, vars(record).pop(_ABOUT, _NOTHING), strict=True):
        vars(record).setdefault(name, value)
    return True


logging.getLogger("durafold").addFilter(_add_fields)
