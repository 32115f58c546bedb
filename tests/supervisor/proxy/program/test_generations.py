import contextlib
import os
import socket
import stat
import threading
from pathlib import Path

import msgspec
import pytest

from durafold.os import files
from durafold.supervisor.proxy import listeners
from durafold.supervisor.proxy.program import ROUTES_CACHE
from durafold.supervisor.proxy.program.loop import Loop
from durafold.supervisor.proxy.program.routes import DEFAULT, Route
from tests.end_to_end.project import PATIENCE, kill
from tests.supervisor.proxy.program.rig import request


@pytest.fixture
def guardian(own):
    """Its keeper, which has the listener."""
    loop, over = Loop(), threading.Event()
    keeper = listeners.Keeper(loop.watch, loop.forget)

    def run():
        while not over.is_set():
            loop.turn(0.02)

    thread = threading.Thread(target=run)
    thread.start()
    listeners.deposit(listeners.GUARDIAN, own.address, own.listener, 2).close()
    yield keeper
    over.set()
    thread.join()
    keeper.close()


def test_connections_move_to_the_next_generation_as_they_fall_idle(own):
    (old := own.start()).route(before := own.backend())
    idle = [own.client() for _ in range(250)]
    half = own.client().send(request()[:9])
    busy, server = own.client().send(request()), before.accept()
    tunnel, far_end = own.websocket(before)
    old.until(connections=253)
    (new := own.start("proxy@2")).route(after := own.backend())
    assert not old.ask("leave", successor=new.key)["accepting"]
    new.until(connections=250)

    half.send(request()[9:])
    before.accept().serve()
    server.serve()
    assert half.answer() == busy.answer() == (200, b"ok")
    old.until(connections=1, websockets=1)
    tunnel.send(b"on")
    assert far_end.read(2) == b"on"

    kill(old.process.pid)
    for client in (busy, half, idle[0], idle[-1], own.client()):
        client.send(request("POST", body=b""))
        after.accept().serve(b"HTTP/1.1 204 Done\r\nConnection: close\r\n\r\n")
        assert client.answer() == (204, b"")


def test_a_generation_serves_on_while_its_successor_is_not_there(own):
    (old := own.start()).route(app := own.backend())
    client = own.client()
    old.until(connections=1)
    old.ask("leave", successor="proxy@2")
    client.send(request())
    app.accept().serve()
    assert client.answer() == (200, b"ok")

    new = own.spawn("proxy@2").attach()
    assert old.ask("leave", successor=new.key)["connections"] == 0
    client.send(request())
    new.until(waiting=1)  # It has no routes yet.
    new.set({"a.test": Route((app.address,))})
    app.accept().serve()
    assert client.answer() == (200, b"ok")


def test_with_no_owner_a_proxy_starts_from_the_guardian_and_the_cache(own, guardian):
    app = own.backend()
    files.write_file(ROUTES_CACHE, msgspec.json.encode({DEFAULT: Route((app.address,))}))
    client = own.client().send(request())
    own.spawn()
    app.accept().serve()
    assert client.answer() == (200, b"ok")


def test_an_earlier_owner_is_not_obeyed(own):
    proxy = own.start()
    with contextlib.closing(proxy.owner) as earlier, contextlib.closing(proxy.dial()) as again:
        proxy.attach(epoch=2)
        assert earlier.has_ended()
        assert "succeeded by epoch 2" in proxy.ask("hello", by=again, epoch=1)["error"]
        assert "is obeyed" in proxy.ask("routes", by=again, routes={}, whole=True)["error"]
        assert "is obeyed" in proxy.ask("leave", by=again, successor=None)["error"]
    assert "malformed" in proxy.ask("routes", routes=[], whole=True)["error"]
    assert "no operation" in proxy.ask("dance")["error"]


def test_sigterm_lets_requests_in_flight_finish(own):
    (proxy := own.start()).route(app := own.backend())
    idle = own.client()
    busy, server = own.client().send(request()), app.accept()
    proxy.process.terminate()
    assert idle.has_ended()
    server.serve()
    assert busy.answer() == (200, b"ok")
    assert proxy.process.wait(PATIENCE) == 0


def test_the_listener_is_one_socket_and_not_a_shared_port(own, guardian):
    with listeners.borrow(own.address) as lent:
        assert Path(f"/proc/self/fd/{lent.fileno()}").samefile(
            f"/proc/self/fd/{own.listener.fileno()}"
        )
        assert not lent.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)
    assert listeners.borrow("127.0.0.1:1") is None


def test_no_holder_makes_the_listener_block_for_the_others(own, guardian):
    with listeners.borrow(own.address) as lent, lent.dup():
        assert not os.get_blocking(own.listener.fileno())


def test_an_earlier_owner_cannot_take_the_listener_from_a_keeper(own, guardian):
    listeners.deposit(listeners.GUARDIAN, None, None, 1).close()
    assert guardian.address == own.address
    listeners.deposit(listeners.GUARDIAN, None, None, 2).close()
    assert listeners.borrow(own.address) is None


def test_port_0_becomes_the_same_port_again_unless_it_is_taken(own):
    port = listeners.port_of(own.listener)
    with listeners.bind(own.address, 0, port) as other:
        assert listeners.port_of(other) != port
    own.listener.close()
    with listeners.bind(own.address, 0, port) as again:
        assert listeners.port_of(again) == port


def test_the_file_of_a_unix_listener_goes_only_once_nobody_holds_it(own):
    with listeners.bind("unix:web.sock", 0o660, None):
        listeners.tidy("unix:web.sock")
        assert stat.S_IMODE(Path("web.sock").stat().st_mode) == 0o660
    listeners.tidy("unix:web.sock")
    assert not Path("web.sock").exists()
