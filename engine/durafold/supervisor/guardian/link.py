"""The owner's connection to the guardian."""

import contextlib
import itertools
import os
import subprocess
from typing import Any

import trio

from durafold import AttemptFailed
from durafold.os import json_lines, sockets, surroundings
from durafold.supervisor import layout, presence
from durafold.supervisor.guardian import OPTIONS, PROTOCOL, daemons
from durafold.supervisor.owner.runtimes import copies

_POLL = 0.01


class LinkLost(Exception):
    """The guardian went away before it answered."""


class Connection:
    """Concurrent calls to one guardian."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.pid = 0
        self.options: list[str] = []
        self.lost = trio.Event()
        self._stream = stream
        self._numbers = itertools.count()
        self._calls: dict[int, trio.MemorySendChannel[dict[str, Any]]] = {}
        self._sending = trio.Lock()

    async def call(self, op: str, **arguments: Any) -> Any:
        if self.lost.is_set():
            raise LinkLost
        number = next(self._numbers)
        self._calls[number], answers = trio.open_memory_channel[dict[str, Any]](1)
        try:
            async with self._sending:
                line = json_lines.encode({"id": number, "op": op, **arguments})
                with trio.CancelScope(shield=True):  # Half a line would spoil the next call.
                    await self._stream.send_all(line)
            answer = await answers.receive()
        except (trio.BrokenResourceError, trio.ClosedResourceError, trio.EndOfChannel):
            await self.lost.wait()
            raise LinkLost from None
        finally:
            del self._calls[number]
        if "error" in answer:
            raise AttemptFailed(f"the guardian refused to {op}: {answer['message']}")
        return answer["result"]

    async def receive(self) -> None:
        reader = json_lines.LineReader()
        try:
            while answer := json_lines.decode(await reader.receive(self._stream.receive_some)):
                if caller := self._calls.get(answer["id"]):
                    caller.send_nowait(answer)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            pass
        finally:
            self.close()
            self.lost.set()
            for caller in self._calls.values():
                caller.close()

    def close(self) -> None:
        self._stream.socket.close()


class GuardianLink:
    """Reaches nothing until `begin`, so that no effect runs before the owner has taken charge."""

    def __init__(self, nursery: trio.Nursery, revive: list[str]) -> None:
        self.epoch = 0
        self._nursery = nursery
        self._revive = revive
        self._begun = trio.Event()
        self._connection: Connection | None = None
        self._connected = trio.Event()
        self._launched: subprocess.Popen[bytes] | None = None

    def begin(self, epoch: int) -> None:
        self.epoch = epoch
        self._begun.set()

    async def connection(self) -> Connection:
        """Waits until `establish` has reached a guardian."""
        while self._connection is None or self._connection.lost.is_set():
            await self._connected.wait()
        return self._connection

    async def call(self, op: str, **arguments: Any) -> Any:
        """Repeats the call until some guardian answers it."""
        while True:
            connection = await self.connection()
            unknown = [it for it in OPTIONS if it in arguments and it not in connection.options]
            try:
                if op == "spawn" and unknown:
                    spawned = await connection.call("find", generation=arguments["generation"])
                    return spawned or {"failed": _too_old(unknown), "untried": True}
                return await connection.call(op, **arguments)
            except LinkLost:
                continue

    async def establish(self) -> int:
        """The pid of a guardian that obeys this owner; one is started if there is none."""
        await self._begun.wait()
        while self._connection is None or self._connection.lost.is_set():
            try:
                await self._greet(Connection(await self._dial()))
            except LinkLost:
                await trio.sleep(_POLL)
        return self._connection.pid

    async def _dial(self) -> trio.SocketStream:
        while True:
            try:
                raw = sockets.connect(layout.GUARDIAN_SOCKET)
            except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
                self._launch_if_absent()
                await trio.sleep(_POLL)
            else:
                return trio.SocketStream(trio.socket.from_stdlib_socket(raw))

    def _launch_if_absent(self) -> None:
        if self._launched is not None:
            if (status := self._launched.poll()) is None:
                return
            self._launched = None
            if status > 0:
                raise AttemptFailed(f"the guardian failed: see {layout.DIAGNOSTICS}")
        if presence.holder(".", "guardian") is None:
            self._launched = daemons.launch(_guardian_argv(), ".", {"revive": self._revive})

    async def _greet(self, connection: Connection) -> None:
        self._nursery.start_soon(connection.receive)
        try:
            answer = await self._hello(connection)
            connection.pid, connection.options = answer["pid"], answer.get("options", [])
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        self._connected.set()
        self._connected = trio.Event()

    async def _hello(self, connection: Connection) -> Any:
        """A guardian of another runtime upgrades itself and hangs up, and is dialled anew."""
        ours = {
            "runtime": copies.current(),
            "upgrade": _guardian_argv(),
            "revive": self._revive,
            "environment": surroundings.of_children().variables,
        }
        return await connection.call("hello", protocol=PROTOCOL, epoch=self.epoch, **ours)

    async def share_environment(self) -> None:
        """After a change to it. A guardian that is yet to be greeted gets it then."""
        if self._connection is not None:
            with contextlib.suppress(LinkLost):
                await self._hello(self._connection)

    async def wait_lost(self) -> None:
        await self._begun.wait()
        if self._connection is not None:
            await self._connection.lost.wait()

    async def dismiss(self) -> None:
        """Returns once the guardian has killed what was left, and exited."""
        while True:
            await self.establish()
            connection = await self.connection()
            try:
                await connection.call("exit")
            except LinkLost:
                while presence.holder(".", "guardian") == connection.pid:
                    await trio.sleep(_POLL)
                if not os.path.exists(layout.GUARDIAN_SOCKET):  # Its last act, unless killed.
                    while self._launched is not None and self._launched.poll() is None:
                        await trio.sleep(_POLL / 10)
                    return


def _too_old(options: list[str]) -> str:
    keys = " and ".join(OPTIONS[it] for it in options)
    return (
        f"the guardian runs an older version, which can't set its {keys}: "
        "run `durafold down`, then `durafold up`"
    )


def _guardian_argv() -> list[str]:
    """The folder is named only for those who read `ps`."""
    return [*copies.script("supervisor/guardian/boot.py"), os.getcwd()]
