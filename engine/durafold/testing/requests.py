"""A call of `read_and_send`, as one of the things that a model's users may do."""

from collections.abc import Callable
from dataclasses import dataclass

from durafold.core import annotations
from durafold.core.machine import AnyMachine
from durafold.core.messages import Send
from durafold.core.reactions import Answer, Reader
from durafold.core.values import Command
from durafold.runtime.front_ends.arguments import check_name


@dataclass(frozen=True)
class ReadAndSend:
    """Among a model's `commands`, it stands for `engine.read_and_send(machine, key, function)`."""

    machine: AnyMachine
    key: str
    function: Callable[[Reader], Answer]

    def __post_init__(self) -> None:
        check_name("a key", self.key)
        role = f"ReadAndSend's {annotations.title(self.function)}"
        annotations.signature(self.function, role, "reader")


class Asking(tuple[Send, ...]):
    """Goes where a commit's sends do. Its own are not known yet, so it only names its instance."""

    request: ReadAndSend

    @classmethod
    def of(cls, request: ReadAndSend) -> "Asking":
        made = cls([Send(request.machine, request.key, Command())])
        made.request = request
        return made
