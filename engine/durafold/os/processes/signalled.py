"""Sends each process of a generation its stop signal once, however often that is asked for.

This runs in the guardian. An owner that sent the signal itself could be killed before the log has
heard of it, and its successor would send a second one.

The guardian can be killed too, between the receipt and the signal. So a fork of it sees to both.
The fork shares the guardian's lock, so no successor reads the receipt before it has finished. A
kill that hits the fork too may drop the signal, and SIGKILL still follows at the stop's deadline.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from operator import index
from typing import NamedTuple

from durafold.os import files
from durafold.os.processes import tree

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


class _Order(NamedTuple):
    folder: str
    number: int
    targets: list[Target]
    sent: list[Sent]
    """All of the generation that have had the signal."""


class Signalled:
    """Who has had the signal, by generation. A receipt tells the next guardian."""

    def __init__(self) -> None:
        self._sent: dict[str, list[Sent]] = {}
        self._orders: dict[str, _Order] = {}
        self._replies: list[tuple[Callable[[list[Sent]], None], list[Sent]]] = []

    def ask(
        self,
        generation: str,
        folder: str,
        number: int,
        targets: Iterable[Sequence[int]],
        reply: Callable[[list[Sent]], None],
    ) -> None:
        """`flush` signals the targets in their order, and replies with all that have had it."""
        if generation in self._orders:
            self.flush()
        if generation not in self._sent:
            self._sent[generation] = [
                Sent(*it) for it in files.read_json(f"{folder}/{_RECEIPT}") or ()
            ]
        sent = self._sent[generation]
        had = {it[:2] for it in sent}
        number = index(number)  # A bad request is refused here, and does not fail in `flush`.
        fresh = [Target(index(pid), ticks, bool(catches)) for pid, ticks, catches in targets]
        fresh = [it for it in fresh if it[:2] not in had]
        if any(it.catches for it in fresh):
            self._orders[generation] = _Order(folder, number, fresh, sent)
        elif fresh:  # Without a handler, a second signal does no more than the first.
            sent += deliver(fresh, number)
            _write(folder, sent)
        self._replies.append((reply, sent))

    def flush(self) -> None:
        """One fork serves all who have asked since the last, so that a `down` takes few."""
        orders, self._orders = list(self._orders.values()), {}
        replies, self._replies = self._replies, []
        if orders:
            for order, delivered in zip(orders, _carry_out_in_a_fork(orders), strict=True):
                order.sent.extend(delivered)
        for reply, sent in replies:
            reply(sent)

    def forget(self, generation: str) -> None:
        self._sent.pop(generation, None)


def _carry_out_in_a_fork(orders: list[_Order]) -> list[list[Sent]]:
    with contextlib.ExitStack() as stack:
        try:
            reading, writing = os.pipe()
            report = stack.enter_context(open(reading, "rb"))
            reporter = stack.enter_context(open(writing, "wb"))
            pid = os.fork()
        except OSError:  # A stop may be just what frees a process or a descriptor.
            stack.close()
            return list(map(_carry_out, orders))
        if pid == 0:
            try:
                report.close()  # Or a long report would wait for ever for a guardian that is dead.
                reporter.write(json.dumps(list(map(_carry_out, orders))).encode())
                reporter.flush()
            finally:
                os._exit(0)
        reporter.close()
        told = report.read()
    os.waitpid(pid, 0)
    try:
        return [[Sent(*it) for it in delivered] for delivered in json.loads(told)]
    except ValueError:  # The fork was killed. Its receipts tell how far it got.
        return [_recorded(order) or _carry_out(order) for order in orders]


def _recorded(order: _Order) -> list[Sent]:
    with contextlib.suppress(OSError):
        receipt = files.read_json(f"{order.folder}/{_RECEIPT}") or []
        return [Sent(*it) for it in receipt[len(order.sent) :]]
    return []


def _carry_out(order: _Order) -> list[Sent]:
    # First, since no signal at all does less harm than a second: SIGKILL still follows.
    _write(order.folder, [*order.sent, *(Sent(*it, *moment()) for it in order.targets)])
    delivered = deliver(order.targets, order.number)
    if any(it.refused for it in delivered):
        _write(order.folder, [*order.sent, *delivered])
    return delivered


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
            files.write_json(f"{folder}/{_RECEIPT}", sent)
