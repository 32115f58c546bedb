"""`status` of a log in PostgreSQL. No supervisor runs on one, but one's log can be imported."""

import os

from durafold.reading import read
from durafold.supervisor import status
from durafold.supervisor.control.protocol import Status

_UNSUPERVISED = os.path.dirname(__file__)
"""Stands in for the data folder: as in a copy of one, nothing is found running."""


def describe(url: str) -> Status:
    read(url, [])  # Or a mistyped schema would look like a supervisor that is down.
    return {**status.from_log(_UNSUPERVISED, url), "runtime": None}
