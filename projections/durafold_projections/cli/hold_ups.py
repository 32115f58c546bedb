"""Tells the user what a slow request is waiting for."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

import click

from durafold import Error
from durafold.os import pacing
from durafold_projections.status import releases
from durafold_projections.status.text import hold_up
from durafold_projections.terminal import plain

if TYPE_CHECKING:
    from durafold.supervisor.control.client import Client

INTERVAL = 5.0

_MOST_LINES = 10
_FIRST_LOOK = 0.1
_SLOWEST_LOOK = 1.0


def told(client: "Client", *given: str) -> contextlib.AbstractContextManager[None]:
    """Of a stop: that of the processes with those names, or of any."""

    def lines(status: dict[str, Any]) -> Iterator[str]:
        found = []
        for row in status["processes"]:
            names = (row["name"], releases.label(row))
            meant = not given or {*given} & {*names, *(it.partition("#")[0] for it in names)}
            if meant and (line := hold_up(row)):
                found.append(f"durafold: {line}")
        yield from found[:_MOST_LINES]
        if more := len(found[_MOST_LINES:]):
            yield f"durafold: nor are {more:,} more, which `durafold status` shows"

    return _telling(client, lines, itertools.repeat(INTERVAL))


def of_deploy(client: "Client") -> contextlib.AbstractContextManager[None]:
    pauses = pacing.pauses(_FIRST_LOOK, _SLOWEST_LOOK, factor=1.2)
    return _telling(client, releases.progress, pauses)


@contextlib.contextmanager
def _telling(
    client: "Client", lines: Callable[[dict[str, Any]], Iterable[str]], pauses: Iterator[float]
) -> Iterator[None]:
    """While the block runs, looks at the status after each pause, and says each line once."""
    over = Event()

    def tell() -> None:
        said: set[str] = set()
        statuses = client.statuses()
        while not over.wait(next(pauses)):
            try:
                for line in lines(next(statuses)):
                    if line not in said and not over.is_set():
                        said.add(line)
                        click.echo(plain(line), err=True)
            except (Error, OSError):
                statuses = client.statuses()

    teller = Thread(target=tell, daemon=True)
    teller.start()
    try:
        yield
    finally:
        over.set()
        teller.join(_FIRST_LOOK)
