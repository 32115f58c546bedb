"""A data folder that the guardian's own code writes to, an owner in process, and a receiver."""

import contextlib
import json
import os
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import trio

from durafold import Retry, Send, open_engine
from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.guardian.writer import Writer
from durafold.supervisor.output import model, segments
from durafold.supervisor.output.config import Destination, OutputPlan, Streams
from durafold.supervisor.output.handlers import Pace
from durafold.supervisor.output.model import output
from durafold.supervisor.output.wiring import Outputs, reroute

MIB = 1 << 20
QUICK = Pace(commit=0.02, gather=0.005, retry=Retry(delay=0.02, max_delay=0.05))
NEVER_COMMITTING = QUICK._replace(commit=3600)


def numbered(first, last):
    return b"".join(b"%d %s\n" % (n, b"x" * 90) for n in range(first, last + 1))


async def until(look):
    with trio.fail_after(60):
        while not (seen := look()):
            await trio.sleep(0.005)
    return seen


class Site:
    def __init__(self, folder):
        self.folder = folder
        self._writers = {}

    def writer(self, name="web", generation=1, stream="stdout"):
        if (key := (name, generation, stream)) not in self._writers:
            folder = f"{self.folder}/{layout.output_folder(name, generation)}"
            mark = f"{self.folder}/children/{name}.{generation}.{stream}"
            self._writers[key] = Writer(folder, stream, mark)
        return self._writers[key]

    def write(self, data, **where):
        writer, rest = self.writer(**where), memoryview(data)
        while rest:
            moved = writer.append(lambda file, _, most, it=rest: os.write(file, it[:most]), MIB)
            rest = rest[moved:]

    def restart_guardian(self):
        self._writers.clear()

    def limit(self, size, **own):
        processes = {name: Streams(limit) for name, limit in own.items()}
        plan = msgspec.to_builtins(OutputPlan(usual=Streams(size), processes=processes))
        files.write_json(f"{self.folder}/{segments.SETTINGS}", {"plan": plan})

    def used(self, name="web"):
        return sum(it.stat().st_size for it in (self.folder / "output" / name).rglob("*"))

    @contextlib.asynccontextmanager
    async def owner(self, pace=QUICK, usual=None, sink=None, up=True, **destination):
        if callable(sink):
            sys.modules["sink_under_test"] = types.SimpleNamespace(take=sink, __file__=None)
            sink = "sink_under_test:take"
        plan = OutputPlan(Destination(sink, str(self.folder), **destination), usual or Streams())
        path = list(sys.path)
        async with trio.open_nursery() as nursery:
            outputs = Outputs(nursery, pace)
            async with open_engine(self.folder, [output], handlers=outputs.handlers()) as engine:
                owner = Owner(engine, outputs, plan)
                if up:
                    await owner.up()
                yield owner
            nursery.cancel_scope.cancel()
        sys.path[:] = path
        sys.modules.pop((sink or "").partition(":")[0], None)


class Owner:
    def __init__(self, engine, outputs, plan):
        self.engine, self.outputs, self.plan = engine, outputs, plan

    async def up(self):
        if sends := reroute(self.engine, self.outputs.store(self.plan)):
            await self.engine.send_all(sends)

    async def open(self, generation=1, name="web"):
        receipts = await self.engine.send_all(self.outputs.opening(name, generation))
        return receipts[-1].state.sessions[-1]

    async def retire(self, generation=1, lost_bytes=0):
        await self.engine.send_all([Send(output, "web", model.Retire(generation, lost_bytes))])

    @property
    def state(self):
        return self.engine.state(output, "web")

    def stdout(self, generation=1):
        return next(it for it in self.state.sessions if it.generation == generation).streams[0]

    async def forgotten(self):
        await self.engine.wait(output, "web", lambda state: not state.sessions, timeout=60)

    async def failure(self):
        failing = await until(lambda: [it for it in self.engine.pending_effects() if it.failures])
        return failing[0].error

    async def events(self, kind):
        found, last = [], self.engine.version(output, "web")
        async for record in self.engine.subscribe(machine=output, key="web"):
            found += [record.event] if isinstance(record.event, kind) else []
            if not (last := last - (not record.type.startswith("durafold."))):
                break
        return found


class Receiver(ThreadingHTTPServer):
    """Keeps the records of the requests that it acknowledges."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/ingest?key=s3cret-in-url"
        self.status, self.refused, self.records, self.headers = 204, 0, [], None
        self.most_bytes, self.retry_after = 1 << 30, "0"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A sender that is killed resets its connection."""

    def texts(self):
        return [record.get("text") for record in self.records]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, size = self.server, int(self.headers["Content-Length"])
        body, status = self.rfile.read(size), server.status
        if status is None or len(body) < size:  # Never answers.
            self.rfile.read()
            return
        status = 413 if size > server.most_bytes else status
        if status < 300:
            server.headers = self.headers
            server.records += [json.loads(line) for line in body.split(b"\n")[:-1]]
        else:
            server.refused += 1
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.send_header("Retry-After", server.retry_after)
        self.end_headers()

    def log_message(self, *arguments):
        pass
