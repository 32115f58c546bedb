"""The owner's end of the control socket."""

import contextlib
import errno
import os
import socket
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import trio

from durafold import Error, Refused
from durafold.os import files, json_lines, sockets
from durafold.os.sockets import Listener
from durafold.supervisor import layout
from durafold.supervisor.config.plan import Settings
from durafold.supervisor.control import protocol
from durafold.supervisor.control.requests import COMMANDS, Request
from durafold.supervisor.guardian import daemons
from durafold.supervisor.owner import replacing

AnyRequest = Request | replacing.Request
_ALL_COMMANDS = (*COMMANDS, *replacing.COMMANDS)


def bind(settings: Settings, rehearsal: bool = False) -> Listener:
    """A `rehearsal` binds beside the path, to learn whether the real thing would work."""
    folder, path = os.path.dirname(settings.control_path), settings.control_path
    if rehearsal:
        path = os.path.join(folder, f".{os.urandom(6).hex()}.sock")
    try:
        if folder:
            files.make_folders(folder, 0o755)  # The socket's own mode says who may connect.
        return Listener(path, settings.control_mode, settings.control_uid, settings.control_gid)
    except OSError as error:
        advice = "Clear that path, or set another as [control] path"
        if error.errno in (errno.EPERM, errno.EINVAL):
            advice = "Only root may set a [control] owner, or a group that it is not in"
        raise Refused(
            "control_socket_unusable",
            f"the control socket can't be made at {os.path.abspath(settings.control_path)}: "
            f"{error.strerror}. {advice}",
        ) from None


class ControlServer:
    def __init__(
        self,
        settings: Settings,
        perform: Callable[[AnyRequest, str], Awaitable[Any]],
        bound: Listener | None = None,
    ) -> None:
        self._settings = settings
        self._perform = perform
        self._listener = bound or bind(settings)
        self._connections = 0
        self._answering = 0
        self._advertise()

    def _advertise(self) -> None:
        """Tells clients where the socket is, whatever the config says by then."""
        path = self._settings.control_path
        if (files.read_json(layout.CONTROL_POINTER) or layout.CONTROL_SOCKET) != path:
            files.write_json(layout.CONTROL_POINTER, path)

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                with trio.move_on_after(1.0):
                    await self._accept(nursery)
                with contextlib.suppress(OSError, Refused):  # Either may have been deleted.
                    self._advertise()
                    if not self._listener.is_reachable():
                        stale, self._listener = self._listener, bind(self._settings)
                        stale.close()

    async def _accept(self, nursery: trio.Nursery) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._listener.socket)
            try:
                connection, _ = self._listener.socket.accept()
            except OSError:  # Out of descriptors, for now.
                await trio.sleep(0.05)
            else:
                nursery.start_soon(self._converse, connection)

    async def _converse(self, connection: socket.socket) -> None:
        pid, uid = sockets.peer(connection)
        stream = trio.SocketStream(trio.socket.from_stdlib_socket(connection))
        self._connections += 1
        try:
            with contextlib.suppress(trio.BrokenResourceError, trio.TooSlowError):
                try:
                    if self._connections > protocol.MOST_CONNECTIONS:
                        raise Refused(
                            "busy", f"the owner has {protocol.MOST_CONNECTIONS} clients already"
                        )
                    reader = json_lines.LineReader(protocol.MOST_REQUEST_BYTES)
                    while line := await _read_request(stream, reader):
                        await self._answer(stream, line, f"pid {pid}, uid {uid}")
                except Refused as refusal:
                    await _write(stream, _failure(refusal.code, str(refusal)))
        finally:
            self._connections -= 1
            stream.socket.close()

    async def _answer(self, stream: trio.SocketStream, line: bytes, client: str) -> None:
        self._answering += 1
        try:
            try:
                name, request = _parse(line)
                result = await self._perform(request, f"{name} by {client}")
                reply = protocol.encode(ok=True, result=result)
            except Error as error:
                reply = _failure(error.code, str(error))
            except OSError as error:
                reply = _failure("storage_error", f"the data folder can't be used: {error}")
            except Exception:
                daemons.complain("owner", traceback.format_exc())
                reply = _failure("internal", f"the owner failed: see {layout.DIAGNOSTICS}")
            await _write(stream, reply)
        finally:
            self._answering -= 1

    async def finish_answers(self, patience: float) -> None:
        """Gives the replies that are on their way a moment to leave."""
        with trio.move_on_after(patience):
            while True:
                await trio.sleep(0.002)
                if not self._answering:
                    return

    def close(self) -> None:
        self._listener.close()


def _failure(code: str, message: str) -> bytes:
    return protocol.encode(ok=False, error={"code": code, "message": message})


async def _write(stream: trio.SocketStream, reply: bytes) -> None:
    with trio.fail_after(protocol.IDLE_SECONDS):
        await stream.send_all(reply)


async def _read_request(stream: trio.SocketStream, reader: json_lines.LineReader) -> bytes:
    try:
        with trio.fail_after(protocol.IDLE_SECONDS):
            return await reader.receive(stream.receive_some)
    except json_lines.LineTooLong:
        raise Refused(
            "request_too_large", f"a request may have at most {protocol.MOST_REQUEST_BYTES:,} bytes"
        ) from None


def _parse(line: bytes) -> tuple[str, AnyRequest]:
    if (fields := json_lines.decode(line)) is None:
        raise Refused("bad_request", "a request is one JSON object on one line")
    version = fields.pop("v", None)
    if type(version) is not int or version != protocol.VERSION:
        raise Refused("unsupported_version", f'this owner speaks only "v": {protocol.VERSION}')
    name = fields.get("command")
    if not isinstance(name, str):
        raise Refused("bad_request", f'give a "command": one of {", ".join(COMMANDS)}')
    if name not in _ALL_COMMANDS:
        raise Refused("unknown_command", f"unknown command: {name[:200]}")
    try:
        request: AnyRequest = msgspec.convert(fields, AnyRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refused("bad_request", f"{name}: {str(error)[:500]}") from None
    return name, request
