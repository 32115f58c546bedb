"""The JSON lines that owner, guardian, proxy and clients take. No request is carried out."""

import contextlib
import json
import socket
from unittest.mock import Mock

import msgspec
import trio
import trio.testing

from durafold import Refused
from durafold.os import files, sockets
from durafold.supervisor import layout
from durafold.supervisor.config.plan import Plan, Service, Settings
from durafold.supervisor.control import client, protocol
from durafold.supervisor.control.server import ControlServer
from durafold.supervisor.guardian import loop as guardian
from durafold.supervisor.job.client import Connection
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import Policy
from durafold.supervisor.proxy.program import routes, socket_path
from durafold.supervisor.proxy.program.control import Control
from durafold.supervisor.proxy.program.entrance import Entrance
from durafold.supervisor.proxy.program.loop import Loop
from durafold.supervisor.proxy.program.site import Site
from tests.fuzz.target import JSON_WORDS, pieces, target, waiting

PLAN = msgspec.to_builtins(Plan(Settings(), {"web": Service(Spec(["x"], "/"), Policy())}))
JOB = {"id": "j", "scope": {"server_root": "r"}, "capability": "files.write", "target": "a"}
REFUSALS = ("bad_request", "unsupported_version", "unknown_command")


def lines(*messages):
    return b"".join(json.dumps(it).encode() + b"\n" for it in messages)


def objects(data):
    """Those of the whole lines, up to the first that is something else."""
    with contextlib.suppress(ValueError, RecursionError):
        for line in data.split(b"\n")[:-1]:
            if not isinstance(found := json.loads(line), dict):
                return
            yield found


@target(
    [
        protocol.encode(command="ping") + protocol.encode(command="scale", name="a", replicas=2),
        protocol.encode(command="up", id="1", plan=PLAN),
        protocol.encode(command="job", job={**JOB, "data": "YQ==", "timeout": 1.5}),
        protocol.encode(command="signal", name="a", signal="HUP", id="é")[:-1],
    ],
    JSON_WORDS,
)
def owner_requests():
    """Each line gets one answer, however it is cut, and a request means the same if sent again."""

    async def echo(request, cause):
        return msgspec.to_builtins(request)

    async def ask(parts):
        ours, theirs = socket.socketpair()
        with ours:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(server._converse, theirs)
                for part in parts:
                    ours.sendall(part)
                    await trio.testing.wait_all_tasks_blocked()
                ours.shutdown(socket.SHUT_WR)
            return waiting(ours).splitlines()

    async def check(data):
        data = b"\n".join(data.split(b"\n")[:20])  # The answers must fit in the socket.
        answers = await ask([data])
        assert len(answers) == (data.removesuffix(b"\n").count(b"\n") + 1 if data else 0)
        assert await ask(pieces(data, 4)) == answers
        for line in answers:
            answer = json.loads(line)
            if answer["ok"]:
                assert await ask([protocol.encode(**answer["result"])]) == [line]
            else:
                assert answer["error"]["code"] in REFUSALS and answer["error"]["message"]

    files.make_folders(layout.RUN)
    with contextlib.closing(ControlServer(Settings(), echo)) as server:
        yield lambda data: trio.run(check, data)


DONE = {"id": "j", "capability": "files.write", "target": "a", "state": "written", "data": "YQ=="}


@target(
    [
        protocol.encode(ok=True, result=DONE),
        protocol.encode(ok=True, result={"writes": 1}),
        protocol.encode(ok=False, error={"code": "not_ready", "message": "it ended"}),
        protocol.encode(ok=False, error={"code": "fenced", "message": "ask again"}),
    ],
    JSON_WORDS,
)
def owner_replies():
    """A client gives a result only if the reply says ok, and otherwise an error with a code."""

    def check(data):
        asked = Mock(client.Client, ask=lambda command, **_: client.result_of(data, "socket"))
        jobs = Connection(asked)
        for call in (
            lambda: asked.ask("ping"),
            jobs.capabilities,
            lambda: jobs.cancel("j"),
            lambda: jobs.run({**JOB, "content": "a"}),
        ):
            try:
                call()
            except (Refused, client.NoAnswer) as error:
                assert isinstance(error.code, str)
            else:
                assert json.loads(data)["ok"] is True

    yield check


@target(
    [lines({"id": 1, "op": "hello", "epoch": 1}, {"id": 2, "op": "find", "generation": "é"})],
    JSON_WORDS,
)
def guardian_requests():
    """It is given each object up to the first bad line, which costs only that connection."""
    loop = guardian.Loop()

    def served(parts):
        found = []
        ours, theirs = socket.socketpair()
        with ours, contextlib.suppress(BrokenPipeError):
            peer = guardian.Peer(loop, theirs, lambda peer, request: found.append(request))
            for part in parts:
                ours.sendall(part)
                loop.turn(0)
        loop.turn(0)
        assert peer.closed
        return repr(found)

    def check(data):
        assert served([data]) == served(pieces(data)) == repr(list(objects(data)))

    yield check


ROUTE = {"backends": ["unix:a"], "answer": {"status": 503, "message": "no"}, "patience": 1}
ROUTES = {"op": "routes", "routes": {"*": ROUTE, "b": None}, "whole": False}


@target(
    [
        lines({"op": "hello", "epoch": 1}, ROUTES, {"op": "idle", "name": "*"}, {"op": "counts"}),
        lines(ROUTES, {"op": "open", "group": "a"}, {"op": "busy", "backend": "a"}),
        lines({"op": "hello", "epoch": 2}, {"op": "cut", "group": "a"}, {"op": "wanted"}),
        lines({"op": "hello", "epoch": 2}, {"op": "leave", "successor": None}, {"op": "adopt"}),
    ],
    JSON_WORDS,
)
def proxy_control():
    """No line stops the proxy, cuts make no difference, and only an owner changes the routes."""
    loop = Loop()
    entrance = Mock(Entrance, is_open=lambda: True, leave=lambda to: None, note_routes=lambda: None)

    def outcome(parts):
        site = Site(loop, routes.Settings())
        with (
            contextlib.closing(Control("key", site, entrance).door),
            sockets.connect(socket_path("key")) as ours,
        ):
            ours.setblocking(False)
            loop.turn(0)
            with contextlib.suppress(BrokenPipeError):
                for part in parts:
                    ours.sendall(part)
                    loop.turn(0)
            answers = [json.loads(it) for it in waiting(ours).splitlines()]
        loop.turn(0)
        kinds = [it.get("error", type(it.get("result"))) for it in answers]
        return kinds, {name: it.route for name, it in site.router.lanes.items()}

    def check(data):
        data = b"\n".join(data.split(b"\n")[:20])
        answers, lanes = outcome([data])
        assert outcome(pieces(data)) == (answers, lanes)
        asked = [it.get("op") for it in objects(data)]
        assert len(answers) <= sum(it not in ("wanted", "adopt") for it in asked)
        assert "hello" in asked or lanes == {routes.DEFAULT: routes.Route()}

    with loop.epoll, loop.clients:
        yield check
