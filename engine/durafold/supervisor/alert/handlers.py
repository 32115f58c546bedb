"""Delivers a message. No failure that leaves here has an address, a header or any output in it.

After a 400, 413 or 422, the message is offered again without `why`'s text. It goes without that too
if `why` fails or takes over 20 s. A webhook's variables are filled in at each attempt, so after a
change of address the rest goes to the new one.

`up` and `retry` try at once. `down` gives the last messages up to 5 s, unless the receiver has
already failed, and leaves the rest for the next `up`.
"""

import contextlib
import os
import socket
import subprocess
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
import trio

from durafold import Attempt, AttemptFailed, Engine, Handler, Retry, replace
from durafold.os import surroundings
from durafold.os.processes import identity
from durafold.supervisor.alert import config, message, posting, programs
from durafold.supervisor.alert import vocabulary as v
from durafold.supervisor.alert.message import Letter
from durafold.supervisor.alert.model import alert
from durafold.supervisor.config.plan import Receiver
from durafold.supervisor.config.values import Mistake
from durafold.supervisor.owner.runtimes import copies
from durafold.supervisor.process.launch import Launcher, Place, Unlaunchable

RETRY = Retry(delay=1.0, max_delay=60.0)

_WHY = "durafold_projections.why.for_alert"
_WHY_TIMEOUT = 20.0
_MOST_EXPLAINED = 3
_START_TIMEOUT = 20.0
"""For the program that posts, on top of the webhook's own time."""


class CommandFailed(AttemptFailed):
    output = b""
    """For whoever asked for a test. It is not part of the error's text."""


class Courier:
    def __init__(self, launcher: Launcher, receivers: Callable[[], dict[str, Receiver]]) -> None:
        self._launcher = launcher
        self._receivers = receivers
        self._turns: dict[str, trio.Lock] = defaultdict(trio.Lock)
        self._whys: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
        """By alert and message, so that a retry need not ask again."""
        self.may_begin = trio.Event()
        """Set once what an earlier owner left running has been ended."""

    def handler(self) -> Handler:
        return Handler(self._deliver, retry=RETRY)

    async def _deliver(
        self, effect: v.Deliver, attempt: Attempt, engine: Engine
    ) -> v.NoteDelivered:
        name = attempt.key
        await self.may_begin.wait()
        async with self._turns[name]:
            outbox = {it.id: it for it in engine.state(alert, name).outbox}
            if (receiver := self._receivers().get(name)) is None:
                raise AttemptFailed("its settings are gone: run `durafold up`")
            if owed := outbox.get(effect.message):
                whys = self._whys[name] = {
                    k: it for k, it in self._whys[name].items() if k in outbox
                }
                whys[owed.id] = whys.get(owed.id) or await self._ask_why(name, receiver, owed)
                letter = message.letter(owed, _origin(name, receiver), whys[owed.id])
                await self._send(receiver, letter)
                del whys[owed.id]
        return v.NoteDelivered(effect.message)

    async def try_out(self, name: str, receiver: Receiver) -> None:
        """Sends a test message once, the way that any other goes."""
        await self.may_begin.wait()
        await self._send(receiver, message.trial(os.urandom(16).hex(), _origin(name, receiver)))

    async def _ask_why(self, name: str, receiver: Receiver, owed: v.Message) -> tuple[str, ...]:
        """Empty if `why` fails, which holds up no alert."""
        question = {
            "alert": name,
            "message": owed.id,
            "incidents": owed.incidents[:_MOST_EXPLAINED],
            "output": receiver.output and owed.status == "firing",
            "secrets": [it for each in self._receivers().values() for it in self._secrets(each)],
        }
        variables = surroundings.of_children().variables
        try:
            given = msgspec.json.encode(question)
            ending = await programs.run(copies.argv(_WHY), given, _WHY_TIMEOUT, variables)
            return msgspec.json.decode(ending.output, type=tuple[str, ...])
        except (OSError, msgspec.DecodeError):
            return ()

    def _secrets(self, receiver: Receiver) -> list[str]:
        """A webhook's address and headers, as they are written and with their variables."""
        if not receiver.webhook:
            return []
        secrets = [receiver.webhook, *receiver.headers.values()]
        with contextlib.suppress(Unlaunchable, Mistake):
            variables = self._launcher.orders(receiver.spec, Place(task=True))["env"]
            url, headers = config.filled_in(receiver, variables)
            secrets += url, *headers.values()
        return secrets

    async def _send(self, receiver: Receiver, letter: Letter) -> None:
        spec, place, problem = receiver.spec, Place(task=True), ""
        try:
            orders = self._launcher.orders(spec, place)
        except Unlaunchable as error:  # That broken file may be just what the alert is about.
            bare = replace(spec, env_file=None, shared_env_files=())
            orders, problem = self._launcher.orders(bare, place), f"; {error}"
        try:
            if receiver.webhook:
                await _post(receiver, orders["env"], letter)
            else:
                await _run(receiver, orders, letter)
        except Mistake as mistake:
            raise AttemptFailed(f"{mistake}{problem}") from None
        except OSError as error:
            what = "the program that posts" if receiver.webhook else "the command"
            raise AttemptFailed(f"{what} can't be started: {error.strerror}{problem}") from None


async def _post(receiver: Receiver, variables: dict[str, str], letter: Letter) -> None:
    url, headers = config.filled_in(receiver, variables)
    bodies = [letter.json(), *([letter._replace(whys=()).json()] if letter.whys else [])]
    post = posting.Post(url, {"Idempotency-Key": letter.id, **headers}, receiver.timeout, bodies)
    argv, timeout = copies.argv(posting.__name__), receiver.timeout + _START_TIMEOUT
    ending = await programs.run(argv, msgspec.json.encode(post), timeout, variables)
    if ending.status != 0:
        raise AttemptFailed(f"the program that posts {_ending(ending.status, timeout)}")
    result = msgspec.json.decode(ending.output, type=posting.Result)
    if result.failure:
        raise AttemptFailed(result.failure, retry_after=result.retry_after)


async def _run(receiver: Receiver, orders: dict[str, Any], letter: Letter) -> None:
    argv, variables = orders["argv"], {**orders["env"], **letter.variables()}
    if "own_umask" in orders:
        argv = ["/bin/sh", "-c", f'umask {orders["own_umask"]:03o}; exec "$@"', "sh", *argv]
    # The config may have been in a release that has since been deleted.
    cwd = orders["cwd"] if os.path.isdir(orders["cwd"]) else "/"
    given = letter.text().encode(errors="backslashreplace")
    ending = await programs.run(argv, given, receiver.timeout, variables, cwd, subprocess.STDOUT)
    if ending.status != 0:
        failure = CommandFailed(f"the command {_ending(ending.status, receiver.timeout)}")
        failure.output = ending.output
        raise failure


def _ending(status: int | None, timeout: float) -> str:
    if status is None:
        return f"did not end in {timeout:g} s"
    if status < 0:
        return f"was killed by {identity.signal_name(-status)}"
    return f"exited with code {status}"


def _origin(name: str, receiver: Receiver) -> dict[str, str]:
    origin = {"host": socket.gethostname(), "folder": receiver.spec.cwd, "alert": name}
    return {key: it.encode(errors="backslashreplace").decode() for key, it in origin.items()}
