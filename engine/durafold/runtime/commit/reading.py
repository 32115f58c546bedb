"""Calls a function that reads states within a batch, and commits the request that it makes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from durafold.core import annotations, notices
from durafold.core.annotations import kind_of
from durafold.core.errors import Refused, Stranded, UsageError
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import Receipt, Send
from durafold.core.reactions import Answer, Reader
from durafold.core.values import Command, State
from durafold.log.instances import stranding
from durafold.runtime.commit.batch import Batch, Name, NextBatch
from durafold.runtime.commit.pending import fault
from durafold.runtime.effects.acting import CHOOSING
from durafold.runtime.front_ends.arguments import check_name, check_sends

S = TypeVar("S", bound=State)
T = TypeVar("T")


class BatchReader(Reader):
    """Sees what the batch has decided so far. A server checks all that it reads at the commit."""

    def __init__(self, batch: Batch, machine: AnyMachine, key: str) -> None:
        super().__init__(machine.name, key)
        self.names: dict[Name, None] = {}
        self.wholes: dict[str, None] = {}
        self._batch, self._machine = batch, machine
        self._is_open = True
        self._trouble: Exception | None = None
        """The store's, which is no fault of the function's, and not for it to catch."""

    def get(self, machine: Machine[S, Any, Any], key: str) -> S | None:
        self._check(machine)
        name = (machine.name, check_name("a key", key))
        self.names[name] = None
        found = self._from_the_store(lambda: self._batch.read(name))
        if found.fault is not None:
            raise stranding(*name, found.fault)
        return machine._copy(found.state) if found.version else None

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        self._check(machine)
        self.wholes[machine.name] = None
        own = (self.machine, self.key)
        found: dict[str, S] = self._from_the_store(lambda: self._batch.read_all(machine, own))
        return found

    def _check(self, machine: AnyMachine) -> None:
        if not self._is_open:
            raise UsageError("a Reader can be used only within the call that it was given to")
        self._batch._fold.table(machine)

    def _from_the_store(self, read: Callable[[], T]) -> T:
        try:
            return read()
        except Exception as error:
            self._trouble = error
            raise

    def ask(self, function: Callable[..., Answer], *args: object) -> list[Send] | None:
        """Calls `function(*args, self)`, and checks what it gives."""
        token = CHOOSING.set(True)
        try:
            answer = function(*args, self)
        except (Refused, Stranded, UsageError):
            raise
        except Exception as error:
            raise fault(self._machine, self.key, annotations.title(function), error) from error
        finally:
            CHOOSING.reset(token)
            self._is_open = False
            if self._trouble is not None:
                raise self._trouble
        if answer is None:
            return None
        if isinstance(answer, Command):
            answer = [Send(self._machine, self.key, answer)]
        if not isinstance(answer, (list, tuple)):
            raise UsageError(
                f"{annotations.title(function)} returned {kind_of(answer)}: return one command, a "
                "list of Send(machine, key, command), or None"
            )
        return check_sends(self._batch._fold, answer)


def read_and_send(
    batch: Batch,
    machine: AnyMachine,
    key: str,
    function: Callable[[Reader], Answer],
    command_id: str,
    cause: str,
) -> Receipt[Any]:
    """A repeat could choose other instances, so the id is kept with the request's own."""
    name, own = (machine.name, key), Send(machine, key, Command())
    if command_id:
        if command_id in batch._command_ids:
            raise NextBatch
        if (remembered := batch._remembered(own, command_id)) is not None:
            earlier = batch._recall([own] * max(len(remembered.outcomes), 1), command_id)
            return _as_one(earlier or ())
    found = batch.read(name)
    if found.fault is not None:
        raise stranding(*name, found.fault)
    sends = BatchReader(batch, machine, key).ask(function) or []
    receipts, start = [], len(batch.entries)
    parts = [n for n, it in enumerate(sends) if (it.machine.name, it.key) == name]
    with batch._one_commit():
        for part, send in enumerate(sends):
            is_own = (send.machine.name, send.key) == name
            receipts.append(batch.decide(send, cause, command_id if is_own else "", part))
        if not parts:
            if command_id:
                draft, entry = batch._notice(name, notices.CommandIgnored(), cause)
                entry.command_id, entry.part = command_id, len(sends)
                batch._keep(name, draft, [entry])
            parts.append(len(sends))
            sends.append(own)
            receipts.append(Receipt((), machine._copy(found.state), found.version))
    if command_id:
        entries = [it for it in batch.entries[start:] if it.command_id]
        batch._remember(command_id, sends, receipts, entries)
    return _as_one([receipts[part] for part in parts])


def _as_one(receipts: Sequence[Receipt[Any]]) -> Receipt[Any]:
    events, last = tuple(event for it in receipts for event in it.events), receipts[-1]
    return Receipt(events, last.state, last.version, last.duplicate)
