"""Deploys to a project, and processes that write down what happens to them."""

import http.client
import os
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from durafold import Refused
from durafold.supervisor.config import loading
from tests.end_to_end.project import PATIENCE, program, until

PROXY = '[proxy]\nlisten = "127.0.0.1:0"\n'
WEB = {"policy": "proxied", "command": program("release_web")}


class Site:
    def __init__(self, project):
        self.project = project
        self.journal = project.folder / "journal"
        self._threads = ThreadPoolExecutor()

    def say(self, what):
        return f'echo "{what} $DURAFOLD_RELEASE" >> {self.journal}'

    def writer(self, name, policy=None, **keys):
        """It is ready once it has written, unless NAME.slow is in its folder.

        It does not stop while NAME.stubborn is there, and exits at its start if NAME.broken is.
        """
        linger = f"while [ -e {name}.stubborn ]; do sleep 0.1; done"
        command = (
            f"[ -e {name}.broken ] && exit 7; "
            f"leave() {{ trap '' TERM; {linger}; {self.say(f'stop {name}')}; exit; }}; "
            f"trap leave TERM; {self.say(f'start {name}')}; touch $$.up; sleep 600 & wait"
        )
        ready = {"command": f"test -e $DURAFOLD_PID.up -a ! -e {name}.slow", "interval": "150ms"}
        stop = {"timeout": "unlimited", **keys.pop("stop", {})}
        policy = {"policy": policy} if policy else {}
        return {"command": command, "ready": ready, "stop": stop, **policy, **keys}

    def written(self):
        return [line.strip() for line in self.project.lines("journal")]

    def await_line(self, line):
        until(lambda: line in self.written(), line)

    def folder(self, name, *files):
        (folder := self.project.folder / name).mkdir(exist_ok=True)
        for file in files:
            (folder / file).touch()
        return folder

    def deploy(self, name, *files, **arguments):
        """`deploy`, without the cost of starting the command."""
        plan = msgspec.to_builtins(loading.load(str(self.project.config)).plan)
        path = str(self.folder(name, *files))
        return self._ask("deploy", plan=plan, path=path, **arguments)

    def rollback(self, release=None):
        return self._ask("rollback", release=release)

    def _ask(self, verb, **arguments):
        return self.project.client.ask(verb, id=os.urandom(8).hex(), **arguments)

    def refusal(self, action, *arguments, **keywords):
        with pytest.raises(Refused) as raised:
            action(*arguments, **keywords)
        return raised.value

    def meanwhile(self, action, *arguments):
        return self._threads.submit(action, *arguments)

    def status(self):
        return self.project.client.status()

    def rows(self):
        return {row["key"]: row for row in self.status()["processes"]}

    def row(self, key, **wanted):
        def look():
            row = self.rows().get(key)
            return row if row and wanted.items() <= row.items() else None

        return until(look, f"{key} to have {wanted}")

    def pids(self):
        return {key: row["pid"] for key, row in self.rows().items()}

    def states(self):
        return {it["id"]: it["state"] for it in self.status()["releases"]}

    def await_state(self, id, state):
        until(lambda: self.states().get(id) == state, f"{id} to be {state}")

    def await_step(self, step):
        until(lambda: (self.status()["deploy"] or {}).get("step") == step, f"the step {step}")

    def references(self):
        return [it["id"] for it in self.status()["release_references"]]

    def get(self, path="/"):
        """The release and the pid that answered."""
        port = self.status()["proxy"]["port"]
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            body = response.read().decode()
            return tuple(body.split()) if response.status == 200 else response.status
        finally:
            connection.close()

    def hold(self, name):
        """A request that keeps that release draining until `let_go`."""
        answer = self.meanwhile(self.get, "/held")
        until((self.folder(name) / "held").exists, "the request to arrive")
        return answer

    def let_go(self, name):
        self.folder(name, "let-go")
