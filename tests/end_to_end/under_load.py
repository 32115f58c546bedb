"""Deploys, owner replacements and SIGKILLs, under clients that never retry.

`python -m tests.end_to_end.under_load` plays it in full. test_under_load.py plays a short one.
"""

import argparse
import http.client
import itertools
import json
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.end_to_end.deploying import PROXY, Site
from tests.end_to_end.project import PATIENCE, PROGRAMS, Project, kill, kill_all_in, until

APP = PROGRAMS.parent / "projects" / "shop" / "app.py"
UVICORN = [sys.executable, "-m", "uvicorn", "app:app", "--port", "${PORT}"]
UVICORN += ["--lifespan", "off", "--no-access-log"]


class Outcome(NamedTuple):
    requests: int
    posts: int
    failed: list[str]
    lost: int
    duplicated: int
    slowest: float
    releases_seen: int
    echoes: int
    overlaps: int
    """How often a singleton found another one running."""


class Shopper(threading.Thread):
    """One keep-alive connection. It counts a failure, but never sends that request again."""

    def __init__(self, name, port, over, pause):
        super().__init__(name=name, daemon=True)
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        self._over, self._pause = over, pause
        self.requests, self.slowest = 0, 0.0
        self.posted, self.failed, self.releases = [], [], set()

    def run(self):
        for number in itertools.count():
            if self._over.wait(self._pause):
                self._connection.close()
                return
            order, began = f"{self.name}-{number}" if number % 2 else "", time.monotonic()
            self.posted += [order] if order else []
            try:
                self._connection.request("POST" if order else "GET", "/", order or None)
                response = self._connection.getresponse()
                release, _, echo = response.read().decode().partition(" ")
                if (response.status, echo) != (200, order):
                    self.failed.append(f"{order or 'GET'}: {response.status} {release} {echo}")
                self.releases.add(release)
            except (OSError, http.client.HTTPException) as error:
                self.failed.append(f"{order or 'GET'}: {error!r}")
                self._connection.close()
            self.requests += 1
            self.slowest = max(self.slowest, time.monotonic() - began)


class Talker(threading.Thread):
    """One WebSocket, which must stay on its release until it is closed."""

    def __init__(self, port):
        super().__init__(daemon=True)
        self._url = f"ws://127.0.0.1:{port}/"
        self.releases, self.echoes, self.closed_at = set(), 0, None
        self.start()
        until(lambda: self.echoes, "an echo")

    def run(self):
        with connect(self._url, proxy=None, ping_interval=None, open_timeout=PATIENCE) as socket:
            try:
                while True:
                    socket.send(str(self.echoes))
                    release, echo = socket.recv(PATIENCE).split()
                    assert echo == str(self.echoes)
                    self.releases.add(release)
                    self.echoes += 1
                    time.sleep(0.05)
            except ConnectionClosed:
                self.closed_at = time.time()


class Shop:
    def __init__(self, project):
        self.project, self.site = project, Site(project)
        self._settings = itertools.count(300)
        self._deploys = itertools.count(1)
        self._history_limit, self._drain_timeout = next(self._settings), "unlimited"
        shutil.copy(APP, project.folder)
        self._configure()
        project.up()

    def _configure(self):
        folder = self.project.folder
        alone = f"exec 9> {folder}/lock; flock -n 9 || echo >> {folder}/overlaps; exec sleep 86400"
        self.project.configure(
            f'history_limit = "{self._history_limit}MiB"\n'
            f'{PROXY}drain_timeout = "{self._drain_timeout}"',
            web={
                "policy": "proxied",
                "command": UVICORN,
                "ready": {"http": "/"},
                "env": {"ORDERS": str(folder / "orders")},
            },
            worker={"policy": "companion", "command": ["sleep", "86400"]},
            clock={"policy": "singleton", "command": alone},
        )

    def deploy(self):
        name = f"v{next(self._deploys)}"
        shutil.copy(APP, self.site.folder(name))
        done = json.loads(self.project.run("deploy", name, "--json").stdout)
        assert (done["release"]["id"], done["release"]["state"]) == (name, "active")

    def replace_the_owner(self):
        self._history_limit = next(self._settings)
        self._configure()
        before, status = (
            self.project.owner,
            json.loads(self.project.run("up", "-d", "--json").stdout),
        )
        assert status["owner"]["pid"] != before
        return status["owner_transition"]

    def sigkill(self, role):
        holder = self.project.client.holder
        kill(dead := until(lambda: holder(role), f"the {role}"))
        until(lambda: holder(role) not in (None, dead), f"another {role}")

    def set_a_drain_deadline(self, seconds):
        self._drain_timeout = f"{seconds}s"
        self._configure()


def play(
    project, deploys, replacements, kills, clients=4, pause=0.0, seed=0, tell=lambda line: None
):
    """Deploys go on in one thread and everything else in another, so they hit at any step."""
    shop, over, chance = Shop(project), threading.Event(), random.Random(seed)
    site = shop.site
    site.row("web:initial", state="running")
    port = site.status()["proxy"]["port"]
    shoppers = [Shopper(f"c{number}", port, over, pause) for number in range(clients)]
    first = Talker(port)
    for shopper in shoppers:
        shopper.start()

    mishaps = ["replace"] * replacements + ["owner", "guardian"] * kills
    chance.shuffle(mishaps)
    try:
        for number in range(deploys - 1):
            deploying = site.meanwhile(shop.deploy)
            for mishap in mishaps[number :: deploys - 1]:
                time.sleep(chance.random())
                if mishap == "replace":
                    assert not shop.replace_the_owner()["disruptive"]
                else:
                    shop.sigkill(mishap)
            deploying.result()
            tell(f"deploy {number + 1}, with: {', '.join(mishaps[number :: deploys - 1]) or '-'}")

        # With no deadline, the first WebSocket has outlasted all that. Only one ends the second.
        second, served = Talker(port), site.status()["active_release"]
        shop.set_a_drain_deadline(1)
        shop.deploy()
        until(lambda: second.closed_at, "the drain deadline")
        [deadline] = [
            it["data"]["drain_until"]
            for it in project.events("releases")
            if it["type"] == "ReleaseQuieted" and it["data"]["release"] == served
        ]
        assert second.closed_at >= deadline and second.releases == {served}
        heard = first.echoes
        until(lambda: first.echoes > heard, "one more echo")
        assert first.releases == {"initial"} and first.closed_at is None
        until(lambda: site.references() == ["initial", f"v{deploys}"], "the others to stop")
    finally:
        over.set()
    for shopper in shoppers:
        shopper.join()
    project.run("down")
    project.assert_nothing_runs()

    posted = [order for it in shoppers for order in it.posted]
    taken = Counter(project.lines("orders"))
    return Outcome(
        requests=sum(it.requests for it in shoppers),
        posts=len(posted),
        failed=[failure for it in shoppers for failure in it.failed],
        lost=sum(order not in taken for order in posted),
        duplicated=sum(count > 1 for count in taken.values()),
        slowest=max(it.slowest for it in shoppers),
        releases_seen=len(set().union(*(it.releases for it in shoppers))),
        echoes=first.echoes,
        overlaps=len(project.lines("overlaps")),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("deploys", 50), ("replacements", 20), ("kills", 20), ("seed", 0)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.deploys < 2:
        parser.error("--deploys: it takes at least 2")
    folder, began = Path(tempfile.mkdtemp(prefix="under-load-")), time.monotonic()
    try:
        outcome = play(Project(folder), **vars(arguments), tell=lambda it: print(it, flush=True))
    finally:
        kill_all_in(folder)
    print(f"{outcome}, in {time.monotonic() - began:.0f} s")
    if outcome.failed or outcome.lost or outcome.duplicated or outcome.overlaps:
        sys.exit(f"it failed: see {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
