"""A project folder, the real command, and the means to leave no process behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest

from durafold import Refused
from durafold.log.reading import open_source, read_log
from durafold.os import syscalls
from durafold.os.processes.identity import open_pidfd, read_stat
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.config import loading
from durafold.supervisor.control.client import Client, NoAnswer
from durafold.supervisor.owner import incumbent, succession
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.owner.up_down import Switch
from durafold.supervisor.process.model import process
from durafold.supervisor.process.vocabulary import Watcher

PROGRAMS = Path(__file__).parents[2] / "fixtures" / "programs"
COMMAND = [sys.executable, "-P", "-c", "from durafold_projections.cli.main import main; main()"]
SLEEP = ["sleep", "600"]
PATIENCE = 40

# Or each `up` would make a copy of the runtime that has to compile itself.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def program(name, *arguments):
    return [sys.executable, "-I", "-S", str(PROGRAMS / f"{name}.py"), *arguments]


def counter(name):
    return {"command": program("counter", name)}


def await_file(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


def exit_on_cue(code):
    return f"until [ -e cue ]; do sleep 0.02; done; echo last words; exit {code}"


def until(look, what=None):
    """The first true result of `look`."""
    deadline = time.monotonic() + PATIENCE
    while not (seen := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or look}"
        time.sleep(0.02)
    return seen


def alive(pid):
    stat = read_stat(pid)
    return stat is not None and not stat.dead


def freeze(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    for pid in pids:
        stat = Path(f"/proc/{pid}/stat")
        until(lambda stat=stat: stat.read_text().rpartition(") ")[2][0] == "T", "a stop")


def kill(*pids):
    """At one stroke: none of them sees another die."""
    if len(pids) > 1:
        freeze(*pids)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(alive, pids)), "a death")


def running_in(folder):
    """The live processes whose working folder is below `folder`: the ones a test started there."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            stat, cwd = read_stat(pid), os.readlink(f"/proc/{pid}/cwd").removesuffix(" (deleted)")
            if stat and not stat.dead and pid != os.getpid() and Path(cwd).is_relative_to(folder):
                found.append(stat)
    return found


def kill_all_in(folder):
    while found := running_in(folder):
        for stat in found:
            if (pidfd := open_pidfd(stat.pid, stat.start_ticks)) is not None:
                with contextlib.suppress(ProcessLookupError):
                    syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
                os.close(pidfd)
        time.sleep(0.005)


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


class Project:
    keeps_owner = False
    """`apply` then skips the replacement that a changed process takes, and its second of CPU."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.data = folder / ".durafold"
        self.config = folder / "durafold.toml"
        self.client = Client(str(self.data))
        self.command = COMMAND

    def configure(self, top="", **processes):
        tables = "".join(
            f"[process.{name}]\n" + "".join(f"{k} = {_toml(v)}\n" for k, v in table.items())
            for name, table in processes.items()
        )
        self.config.write_text(f"{top}\n{tables}")

    def begin(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        return subprocess.Popen([*self.command, *arguments], cwd=self.folder, **options)

    def run(self, *arguments, status=0, patience=PATIENCE, **options):
        command = self.begin(*arguments, **options)
        out, err = command.communicate(timeout=patience)
        assert command.returncode == status, (out, err)
        return subprocess.CompletedProcess(arguments, status, out, err)

    def up(self, top="", **processes):
        if top or processes:
            self.configure(top, **processes)
        return self.run("up", "-d")

    def apply(self, top="", **processes):
        """`up -d`, without the cost of starting the command."""
        if top or processes:
            self.configure(top, **processes)
        plan = loading.load(str(self.config)).plan
        status = self._hand_over(plan) if self.keeps_owner else None
        return {row["name"]: row for row in (status or Switch(self.client).up(plan))["processes"]}

    def _hand_over(self, plan):
        """Passes the plan off as the one that the owner has. None if that does not work."""
        with contextlib.suppress(OSError, IndexError, NoAnswer, Refused):
            orders = Path(f"/proc/{self.owner}/cmdline").read_text().split("\0")[-3]
            fields = msgspec.to_builtins(plan)
            fields["settings"]["config_digest"] = json.loads(orders)["settings"]["config_digest"]
            return self.client.ask_once("up", id=os.urandom(16).hex(), plan=fields)

    def fail_to_replace(self, top="", **processes):
        """Why a candidate gives up. This process plays it, which saves starting one."""
        self.configure(top, **processes)
        plan = loading.load(str(self.config)).plan
        with contextlib.chdir(self.data), pytest.raises(incumbent.NotReplaced) as raised:
            succession.succeed(plan)
        return str(raised.value)

    def refusal(self, command, **arguments):
        with pytest.raises(Refused) as raised:
            self.client.ask(command, **arguments)
        return raised.value

    def history(self, *keys, machine="process"):
        """One machine's entries, read in this process."""
        entries = (entry for chunk in open_source(self.data).reader(0).chunks() for entry in chunk)
        return [it for it in entries if it.machine == machine and it.key in keys]

    def lines(self, file, at_least=0):
        path = self.folder / file

        def look():
            return path.read_text().splitlines() if path.exists() else []

        until(lambda: len(look()) >= at_least, f"{at_least} lines in {file}")
        return look()

    def environment(self, name):
        path = Path(f"/proc/{self.row(name, state='running')['pid']}/environ")
        entries = os.fsdecode(until(path.read_bytes)).split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry)

    @property
    def owner(self):
        return self.client.holder("owner")

    @property
    def guardian(self):
        return self.client.holder("guardian")

    def rows(self):
        return {row["name"]: row for row in self.client.status()["processes"]}

    def row(self, name, **wanted):
        """Its status, once that has the wanted fields."""

        def look():
            row = self.rows().get(name)
            return row if row and wanted.items() <= row.items() else None

        return until(look, f"{name} to have {wanted}")

    def state(self, name):
        return read_log(self.data, MACHINES).state(process, name)

    def adopted(self, name):
        """Waits until the present owner and guardian have both vouched for it."""

        def look():
            fold = read_log(self.data, MACHINES)
            run, supervisor = fold.state(process, name).run, fold.state(owner, KEY)
            present = Watcher(supervisor.epoch, self.guardian)
            return supervisor.pid == self.owner and run and run.watcher == present

        until(look, f"the adoption of {name}")
        return self.row(name)

    def events(self, key=None):
        lines = self.run("tail", "-n", "100000", "--json").stdout.splitlines()
        events = (event for event in map(json.loads, lines) if event["machine"] != "output")
        return [event for event in events if key in (None, event["key"])]

    def story(self, key):
        return [event["type"] for event in self.events(key)]

    def numbers(self, file, at_least=0):
        return list(map(int, self.lines(file, at_least)))

    def output(self, name, stream="stdout"):
        found = (self.data / "output" / name).glob(f"*/{stream}.*")
        files = {
            (int(f.parent.name), int(f.suffix[1:])): f for f in found if f.suffix[1:].isdecimal()
        }
        return b"".join(file.read_bytes() for _, file in sorted(files.items()))

    def cue(self, file="cue"):
        (self.folder / file).touch()

    def assert_counted_without_loss(self, name):
        counts = self.numbers(f"{name}.counts", 1)
        wanted = b"".join(b"%d\n" % n for count in counts for n in range(1, count + 1))
        assert self.output(name) == wanted

    def assert_nothing_runs(self):
        assert running_in(self.folder) == []
