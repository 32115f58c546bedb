"""Sends each process of a generation its stop signal once, however often that is asked for.

This runs in the guardian. An owner that sent the signal itself could be killed before the log has
heard of it, and its successor would send a second one.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from durafold.system import layout
from durafold.system.files import plain
from durafold.system.processes import tree

_RECEIPT = "signalled.json"


class Target(NamedTuple):
    pid: int
    start_ticks: int
    catches: bool
    """It has a handler for the signal, so it may pass it on."""


class Sent(NamedTuple):
    pid: int
    start_ticks: int
    catches: bool
    at_ticks: int
    last_pid: int
    """With `at_ticks`, this tells the processes that began before the signal from later ones."""
    refused: bool = False


class Signalled:
    """Who has had the signal, by generation. A receipt tells the next guardian."""

    def __init__(self) -> None:
        self._sent: dict[str, list[Sent]] = {}

    def send(self, generation: str, number: int, targets: Iterable[Sequence[int]]) -> list[Sent]:
        """Signals the targets in their order. Returns all that have had the signal so far."""
        folder = layout.child_folder(generation)
        if generation not in self._sent:
            self._sent[generation] = [
                Sent(*it) for it in plain.read_json(f"{folder}/{_RECEIPT}") or ()
            ]
        sent = self._sent[generation]
        had = {it[:2] for it in sent}
        fresh = [Target(pid, ticks, bool(catches)) for pid, ticks, catches in targets]
        if fresh := [it for it in fresh if it[:2] not in had]:
            # First, since no signal at all does less harm than a second: SIGKILL still follows.
            _write(folder, [*sent, *(Sent(*it, *moment()) for it in fresh)])
            sent += (delivered := deliver(fresh, number))
            if any(it.refused for it in delivered):
                _write(folder, sent)
        return sent

    def forget(self, generation: str) -> None:
        self._sent.pop(generation, None)


def deliver(targets: Iterable[Target], number: int) -> list[Sent]:
    sent = []
    for target in targets:
        record = Sent(*target, *moment())
        try:
            tree.send_to(target.pid, target.start_ticks, number)
        except OSError:
            record = record._replace(catches=False, refused=True)
        sent.append(record)
    return sent


def moment() -> tuple[int, int]:
    """Comparable with a process's start time and pid. A tick alone is too coarse."""
    last_pid = 0
    with contextlib.suppress(OSError), open("/proc/loadavg", "rb") as file:
        last_pid = int(file.read().split()[-1])
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")), last_pid


def _write(folder: str, sent: list[Sent]) -> None:
    if os.path.isdir(folder):
        with contextlib.suppress(OSError):  # On a full disk it is still known while we live.
            plain.write_json(f"{folder}/{_RECEIPT}", sent)
