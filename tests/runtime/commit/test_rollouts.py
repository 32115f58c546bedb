"""Three real workers under load are replaced one by one, and then rolled back.

The provider is a mock that charges once for each idempotency key.
"""

import contextlib
import http.server
import json
import signal
import sys
import threading
import time
from collections import defaultdict

import pytest

from tests.support.invoking import invoke
from tests.support.ports import OWN_LOOPBACK
from tests.support.postgres import postgres_url  # noqa: F401
from tests.support.programs import eventually, hear, started

pytestmark = pytest.mark.thorough

OLD = """
import itertools, json, os, signal, sys, threading, time, urllib.request
from durafold import *
from durafold.blocking import open_engine

VERSION = "old"

class Order(State):
    total: int = 0
    done: tuple[str, ...] = ()
class Place(Command): pass
class Note(Command): pass
class Finish(Command): step: str
class Placed(Event):
    total: int
class Noted(Event): pass
class Finished(Event): step: str
class Charge(Effect):
    total: int
class Ship(Effect): pass

def decide(state, command: Place | Note | Finish, ctx):
    if isinstance(command, Finish):
        return [Finished(command.step)]
    return [Placed(100) if isinstance(command, Place) else Noted()]

def evolve(state, event: Placed | Noted | Finished):
    if isinstance(event, Finished):
        return replace(state, done=(*state.done, event.step))
    return Order(event.total) if isinstance(event, Placed) else state

def pending(state) -> list[Charge | Ship]:
    steps = [Charge(state.total), Ship()] if state.total else []
    return [it for it in steps if type(it).__name__ not in state.done][:1]

order = Machine("order", Order, decide, evolve, pending)

def call(**fields):
    request = urllib.request.Request(sys.argv[2], json.dumps(fields).encode())
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

def work(effect: Charge | Ship, attempt):
    step = type(effect).__name__
    call(step=step, order=attempt.key, key=attempt.idempotency_key, by=VERSION,
         uncertain=attempt.uncertain)
    return Finish(step)

if __name__ == "__main__":
    stop, paused = threading.Event(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    signal.signal(signal.SIGUSR1, lambda *_: paused.set())
    with open_engine(sys.argv[1], [order], handlers=[work], rollback_after=2, lock_timeout=60,
                     history_limit=1 << 17) as engine:
        print("ready", flush=True)
        for number in itertools.count():
            if stop.wait(0.05):
                break
            if not paused.is_set():
                key = f"{VERSION}-{os.getpid()}-{number}"
                engine.send(order, key, Place())
                call(step="placed", order=key, by=VERSION)
                for other in list(engine.states(order))[-3:]:
                    try:
                        engine.send(order, other, Note())
                    except Stranded:
                        pass
"""

NEW = (
    OLD.replace('"old"', '"new"')
    .replace("    total: int\nclass Noted", '    total: int\n    coupon: str = ""\nclass Noted')
    .replace("    total: int\nclass Ship", '    total: int\n    currency: str = "USD"\nclass Ship')
    .replace("class Ship(Effect): pass", "class Ship(Effect): pass\nclass Screen(Effect): pass")
    .replace("Charge | Ship", "Screen | Charge | Ship")
    .replace("[Charge(state.total), Ship()]", "[*screening(state), Charge(state.total), Ship()]")
    .replace(
        "def pending(",
        "def screening(state): return [] if 'Charge' in state.done else [Screen()]\ndef pending(",
    )
)


class Provider(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__((OWN_LOOPBACK, 0), _Request)
        self.url = f"http://{OWN_LOOPBACK}:{self.server_port}/"
        self.calls = []
        self.phase = "before"

    def orders(self, step):
        return {it["order"] for it in list(self.calls) if it["step"] == step}

    def handle_error(self, request, client_address):
        """A worker was killed in the middle of a request."""


class _Request(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(call | {"phase": self.server.phase})
        time.sleep(0 if call["step"] == "placed" else 0.2)  # So that work is always in flight.
        self.send_response(204)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("store", ["folder", "postgresql"])
def test_no_order_is_charged_twice_in_a_rollout_and_a_rollback(store, provider, tmp_path, request):
    location = tmp_path / "data" if store == "folder" else request.getfixturevalue("postgres_url")
    for name, source in (("old", OLD), ("new", NEW)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "shop.py").write_text(source)

    def start(name):
        argv = [sys.executable, tmp_path / name / "shop.py", location, provider.url]
        worker = stack.enter_context(started(argv, stderr=errors))
        assert hear(worker) == "ready"
        return worker

    def let_work_be_done():
        shipped = len(provider.orders("Ship"))
        eventually(lambda: len(provider.orders("Ship")) >= shipped + 20, 100)

    def replace(index, name):
        """The second is killed, and the others are asked to stop."""
        leaving, workers[index] = workers[index], start(name)
        assert leaving.poll() is None
        leaving.send_signal(signal.SIGKILL if index == 1 else signal.SIGTERM)
        leaving.wait()
        let_work_be_done()

    def all_are_shipped():
        invoke("settle", "order", "--different", "--data-dir", location)
        return provider.orders("placed") <= provider.orders("Ship")

    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(open(tmp_path / "errors", "ab"))
        workers = [start("old") for _ in range(3)]
        let_work_be_done()
        provider.phase = "rollout"
        replace(0, "new")
        replace(2, "old")  # An old worker restarts in the middle of it.
        replace(1, "new")
        replace(2, "new")
        replace(0, "old")
        replace(1, "old")
        provider.phase = "rollback"
        replace(2, "old")
        for worker in workers:
            worker.send_signal(signal.SIGUSR1)
        eventually(all_are_shipped, 100)
        assert [it.poll() for it in workers] == [None] * 3, (tmp_path / "errors").read_text()

    keys, meanings, tried = defaultdict(set), defaultdict(set), set()
    for it in provider.calls:
        if it["step"] != "placed":
            keys[it["order"], it["step"]].add(it["key"])
            meanings[it["key"]].add((it["order"], it["step"]))
            assert it["uncertain"] or it["key"] not in tried
            tried.add(it["key"])
            if it["order"].startswith("new") and it["phase"] == "rollout":
                assert it["by"] == "new", it
                assert it["step"] != "Charge" or (it["order"], "Screen") in keys, it
    assert {len(it) for it in (*keys.values(), *meanings.values())} == {1}
    assert provider.orders("placed") <= provider.orders("Charge")
    assert len([it for it in provider.orders("Screen") if it.startswith("new")]) > 20
    print(f"{len(provider.orders('Charge'))} orders, {len(provider.calls)} calls")
