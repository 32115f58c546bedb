"""Checks what callers pass, before it can reach a batch that others share."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

from durafold.core import limits
from durafold.core.errors import LimitExceeded, UsageError
from durafold.core.machine import AnyMachine
from durafold.core.messages import Send
from durafold.core.values import Command
from durafold.log.fold import Fold


def check_name(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise UsageError(f"{what} must be a str, not {type(text).__name__}")
    if not text:
        raise UsageError(f"{what} must not be empty")
    if len(text) > limits.NAME_CHARACTERS:
        raise LimitExceeded(
            f"{what} has {len(text):,} characters, and the limit is {limits.NAME_CHARACTERS:,}"
        )
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError(f"{what} {text!a} is not valid Unicode") from None
    # A subclass, such as a StrEnum's member, is stored and compared as plain text.
    return text if type(text) is str else str.__str__(text)


def check_count(what: str, number: object, least: int = 0) -> None:
    if type(number) is not int or number < least:
        raise UsageError(f"{what} must be a whole number, {least:,} or more, not {number!r}")


def check_seconds(what: str, seconds: object) -> float:
    if not isinstance(seconds, (int, float)) or math.isnan(seconds) or seconds < 0:
        raise UsageError(f"{what} must be 0 or more seconds, not {seconds!r}")
    return seconds


def check_around(hook: Any) -> None:
    """A mistake would otherwise fail every attempt."""
    try:
        inspect.signature(hook).bind(None)
        function = inspect.unwrap(hook)
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        is_sound = not is_async and not inspect.isgeneratorfunction(hook)
    except (TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise UsageError(
            "around_attempt must be a plain function of (attempt) that gives a context manager, "
            "such as one under @contextlib.contextmanager"
        )


def check_sends(fold: Fold, sends: Iterable[object]) -> list[Send]:
    if type(sends) is not tuple and not hasattr(sends, "__iter__"):
        raise UsageError(f"expected a list of Send, not a {type(sends).__name__}")
    checked = []
    for send in sends:
        if not isinstance(send, Send):
            raise UsageError(f"expected a Send(machine, key, command), not {type(send).__name__}")
        checked.append(
            check_send(fold, send.machine, send.key, send.command, send.expected_version)
        )
    return checked


def check_send(
    fold: Fold, machine: AnyMachine, key: str, command: Command, expected_version: int | None
) -> Send:
    fold.table(machine)
    if type(command) not in machine.commands:
        given = "the class " + command.__name__ if isinstance(command, type) else None
        raise UsageError(
            f"machine {machine.name!r} takes "
            f"{', '.join(cls.__name__ for cls in machine.commands)}, "
            f"not {given or type(command).__name__}"
        )
    if expected_version is not None:
        check_count("expected_version", expected_version)
    if not (type(key) is str and 0 < len(key) <= limits.NAME_CHARACTERS and key.isascii()):
        key = check_name("a key", key)
    return Send(machine, key, command, expected_version)
