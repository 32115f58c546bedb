"""A real proxy process, with the test in the part of its owner, its clients and its backends."""

import contextlib
import json
import socket
import subprocess
import sys

import msgspec

from durafold.os import sockets
from durafold.supervisor.proxy import listeners
from durafold.supervisor.proxy.program import socket_path
from durafold.supervisor.proxy.program.routes import DEFAULT, Route, Settings
from tests.end_to_end.project import PATIENCE, until
from tests.support.ports import OWN_LOOPBACK

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
UPGRADE = b"Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n"


def request(method="GET", fields=b"", body=None, host="a.test", path="/"):
    sized = b"" if body is None else b"Content-Length: %d\r\n" % len(body)
    head = f"{method} {path} HTTP/1.1\r\nHost: {host}\r\n".encode()
    return head + fields + sized + b"\r\n" + (body or b"")


class Wire:
    """One end of a connection."""

    def __init__(self, connection):
        connection.settimeout(PATIENCE)
        self.socket = connection
        self._file = connection.makefile("rb")
        self.read = self._file.read

    def send(self, data):
        self.socket.sendall(data)
        return self

    def head(self):
        """The first line, and the fields by lower-case name."""
        first, fields = self._file.readline().decode("latin-1").rstrip(), {}
        assert first, "the connection has ended"
        while line := self._file.readline().decode("latin-1").rstrip():
            name, _, value = line.partition(":")
            assert name.lower() not in fields
            fields[name.lower()] = value.strip()
        return first, fields

    def chunk(self):
        size = int(self._file.readline(), 16)
        return self.read(size + 2)[:-2]

    def message(self):
        first, fields = self.head()
        if "transfer-encoding" in fields:
            return first, fields, b"".join(iter(self.chunk, b""))
        return first, fields, self.read(int(fields.get("content-length", 0)))

    def answer(self):
        first, _, body = self.message()
        return int(first.split()[1]), body

    def serve(self, response=OK):
        message = self.message()
        self.send(response)
        return message

    def has_ended(self):
        try:
            return self.read(1) == b""
        except ConnectionResetError:
            return True

    def close(self):
        self._file.close()
        self.socket.close()


class Backend:
    def __init__(self, stack, path=None):
        self._stack = stack
        self.socket = stack.enter_context(socket.socket(socket.AF_UNIX if path else socket.AF_INET))
        self.socket.bind(path or (OWN_LOOPBACK, 0))
        self.socket.settimeout(PATIENCE)
        self.address = f"unix:{path}" if path else "{}:{}".format(*self.socket.getsockname())

    def listen(self):
        self.socket.listen(1024)
        return self

    def accept(self):
        return self._stack.enter_context(contextlib.closing(Wire(self.socket.accept()[0])))

    def has_caller(self):
        self.socket.setblocking(False)
        try:
            return bool(self.accept())
        except BlockingIOError:
            return False
        finally:
            self.socket.settimeout(PATIENCE)


class Generation:
    """It runs in the current folder."""

    def __init__(self, key, address, **settings):
        self.key = key
        given = msgspec.json.encode(Settings(**settings)).decode()
        argv = [
            sys.executable,
            "-P",
            "-m",
            "durafold.supervisor.proxy.program",
            address,
            given,
            key,
        ]
        self.process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self.owner = None

    def dial(self):
        def look():
            assert self.process.poll() is None, self.process.stderr.read()
            with contextlib.suppress(OSError):
                return Wire(sockets.connect(socket_path(self.key)))

        return until(look, "the proxy's socket")

    def attach(self, epoch=1):
        self.owner = self.dial()
        self.ask("hello", epoch=epoch)
        return self

    def ask(self, op, by=None, **arguments):
        wire = (by or self.owner).send(msgspec.json.encode({"op": op, **arguments}) + b"\n")
        answer = json.loads(wire._file.readline())
        return answer.get("result", answer)

    def set(self, routes, whole=True):
        assert self.ask("routes", routes=routes, whole=whole) is None

    def route(self, *backends, group="v1", **fields):
        self.set({DEFAULT: Route(tuple(it.address for it in backends), group, **fields)})

    def until(self, **counts):
        until(lambda: counts.items() <= self.ask("counts").items(), counts)

    def close(self):
        if self.owner:
            self.owner.close()
        self.process.kill()
        assert self.process.communicate()[1] == b""


class Rig:
    def __init__(self, stack, address=f"{OWN_LOOPBACK}:0"):
        self.stack = stack
        self.address = address
        self.listener = stack.enter_context(listeners.bind(address, 0o600, None))

    def spawn(self, key="proxy@1", **settings):
        generation = Generation(key, self.address, **settings)
        return self.stack.enter_context(contextlib.closing(generation))

    def start(self, key="proxy@1", **settings):
        generation = self.spawn(key, **settings).attach()
        listeners.deposit(key, self.address, self.listener, 1).close()
        return generation

    def backend(self, path=None):
        return Backend(self.stack, path).listen()

    def client(self):
        connection = socket.socket(self.listener.family)
        connection.connect(self.listener.getsockname())
        return self.stack.enter_context(contextlib.closing(Wire(connection)))

    def websocket(self, backend):
        client = self.client().send(request(fields=UPGRADE))
        server = backend.accept()
        server.serve(b"HTTP/1.1 101 Switching Protocols\r\n" + UPGRADE + b"\r\n")
        assert client.head()[0] == "HTTP/1.1 101 Switching Protocols"
        return client, server
