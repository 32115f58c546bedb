import os

import pytest
import trio

from durafold.os import sockets
from durafold.supervisor.process import probes, specs
from durafold.supervisor.process.specs import Spec


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / ("long" * 40)).mkdir()
    return str(folder / "app.sock")


async def probe(kind, path, page=""):
    own = Spec(["app"], "", host="notes.example.com", socket=path)
    return await probes.check(kind, *specs.store([Spec([":${PORT}" + page], ""), own]), None, 30)


@pytest.mark.parametrize(("kind", "page"), [("tcp", ""), ("http", "/")])
async def test_a_probe_says_why_a_unix_socket_does_not_answer(path, kind, page):
    assert await probe(kind, path, page) == "its socket is not there"
    sockets.Listener(path).socket.close()
    assert await probe(kind, path, page) == "connection refused"


async def test_probes_reach_a_unix_socket_at_a_long_path(path, nursery):
    listener = trio.SocketListener(trio.socket.from_stdlib_socket(sockets.Listener(path).socket))
    requests = []

    async def answer(stream):
        if request := await stream.receive_some():
            requests.append(request)
            status = b"200" if b"/health " in request else b"500"
            await stream.send_all(b"HTTP/1.1 %s X\r\nContent-Length: 0\r\n\r\n" % status)

    await nursery.start(trio.serve_listeners, answer, [listener])
    assert len(os.fsencode(path)) > 108
    assert await probe("tcp", path) is None
    assert await probe("http", path, "/health") is None
    assert await probe("http", path, "/") == "HTTP 500"
    assert b"Host: notes.example.com" in requests[0]
