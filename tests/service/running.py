"""A copy of the order service under uvicorn, and customers who keep ordering from it."""

import contextlib
import http.client
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

from tests.support.ports import free_port
from tests.support.programs import REPOSITORY, open_files

SOURCE = REPOSITORY / "fixtures/order_service"
PATIENCE = 240
"""Seconds, on a machine that is busy with other tests."""

TEA = {"address": "1 Ada Lane", "item": "tea", "cents": 1_200}
SOFA = {**TEA, "item": "sofa", "cents": 250_000}
DECLINED, OUT_OF_STOCK = {**TEA, "cents": 402}, {**TEA, "item": "unicorn"}


def eventually(condition):
    """It looks seldom, since each look reads /proc or makes a request."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.1)
    return result


class Service:
    def __init__(self, folder, location, partners, workers):
        self.folder = shutil.copytree(SOURCE, folder, ignore=shutil.ignore_patterns("__pycache__"))
        self._workers, self._port = workers, free_port()
        self._output = folder / "output.txt"
        variables = {"ORDERS_LOG": str(location), "PARTNERS_URL": partners.url, "no_proxy": "*"}
        self._environment = {**os.environ, **variables}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *raised):
        self.kill()
        print(self._output.read_text()[-20_000:])

    def start(self):
        options = f"--port {self._port} --workers {self._workers} --no-access-log"
        options += f" --timeout-worker-healthcheck {PATIENCE}"
        with self._output.open("a") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "uvicorn", "app:app", *options.split()],
                cwd=self.folder,
                env=self._environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def kill(self):
        """uvicorn and all of its workers, at once."""
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            eventually(lambda: not self.workers() and self._is_port_free())

    def _is_port_free(self):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", self._port)):
            return True

    def workers(self):
        """The pids of those that are alive."""
        pids = map(int, re.findall(r"Started server process \[(\d+)\]", self._output.read_text()))
        return {it for it in pids if _is_alive_in(it, self._process.pid)}

    def await_workers(self, other_than=frozenset()):
        def are_there():
            assert self._process.poll() is None, "uvicorn has ended"
            return len(pids := self.workers()) == self._workers and not pids & other_than

        eventually(are_there)

    def worker_at(self, port):
        """The one that has a connection from that port."""
        rows = [it.split() for it in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        names = {f"socket:[{it[9]}]" for it in rows if it[1].endswith(f":{port:04X}")}
        return next((it for it in self.workers() if names.intersection(open_files(it))), None)

    def replace_workers(self):
        """One at a time, so that old and new code share the log for a while."""
        old = self.workers()
        self._process.send_signal(signal.SIGHUP)
        self.await_workers(other_than=old)

    def ask(self, method, path, body=None):
        """The status and the body. As a client should, it repeats what had no answer, or a 503."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
            with (
                contextlib.closing(connection),
                contextlib.suppress(OSError, http.client.HTTPException),
            ):
                connection.request(
                    method, path, json.dumps(body), {"Content-Type": "application/json"}
                )
                response = connection.getresponse()
                text = response.read()
                assert response.status != 500, f"{method} {path}: {text}"
                if response.status != 503:
                    return response.status, json.loads(text or "null")
            time.sleep(0.05)
        raise AssertionError(f"{method} {path} had no answer")

    def await_end(self, order):
        """Its last phase."""

        def has_ended():
            status, body = self.ask("GET", f"/orders/{order}")
            assert status == 200, f"order {order} is lost"
            return body["phase"] != "running" and body["phase"]

        return eventually(has_ended)


def _is_alive_in(pid, group):
    with contextlib.suppress(OSError):
        state, _, its_group = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:3]
        return state != "Z" and int(its_group) == group
    return False


class Customers:
    """They never repeat a request that was acknowledged, so a lost order stays lost."""

    def __init__(self, service, count, pause):
        self.acknowledged = {}
        self._service, self._pause = service, pause
        self._leaving, self._errors = threading.Event(), []
        self._threads = [threading.Thread(target=self._shop, daemon=True) for _ in range(count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *raised):
        self._leaving.set()
        if kind is None:
            for thread in self._threads:
                thread.join()
        assert self._errors == []

    def place(self, details):
        order = str(uuid.uuid4())
        assert self._service.ask("PUT", f"/orders/{order}", details) == (202, None)
        self.acknowledged[order] = details
        return order

    def approve(self, order):
        assert self._service.ask("POST", f"/orders/{order}/approval", {"by": "bob"}) == (202, None)

    def await_more(self, count):
        wanted = len(self.acknowledged) + count
        eventually(lambda: self._errors or len(self.acknowledged) >= wanted)

    def _shop(self):
        try:
            for details in itertools.cycle([TEA, SOFA, OUT_OF_STOCK, TEA, DECLINED]):
                order = self.place(details)
                if details is SOFA:
                    self.approve(order)
                if self._leaving.wait(self._pause):
                    return
        except Exception as error:
            self._errors.append(error)
