"""durafold's supervisor and supervisord, started on the same commands and asked the same things."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.end_to_end.project import Project, kill_all_in, until


def program(name):
    """From this environment if it is there, so that both run on the same Python."""
    found = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin")
    if found is None:
        raise SystemExit(f"this benchmark needs {name}: see docs/benchmarks.md")
    return found


def seconds_of(command, folder):
    # As installed, a program has its bytecode cached.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


class Durafold:
    def __init__(self, folder, commands, top=""):
        self.project = Project(folder)
        self.folder = folder
        self.project.configure(
            top,
            **{
                name: it if isinstance(it, dict) else {"command": it}
                for name, it in commands.items()
            },
        )

    def run(self, *arguments):
        return seconds_of([program("durafold"), *arguments], self.folder)

    def start(self):
        self.run("up", "-d")
        until(lambda: all(row["state"] == "running" for row in self.project.rows().values()))

    def status(self):
        return self.run("status")

    def pids(self):
        return [self.project.owner, self.project.guardian]

    def captured(self, name):
        files = (self.project.data / "output" / name).glob("*/stdout.*")
        return sum(it.stat().st_size for it in files if it.suffix[1:].isdecimal())

    def proxy_port(self):
        status = subprocess.check_output([program("durafold"), "status", "--json"], cwd=self.folder)
        return json.loads(status)["proxy"]["port"]

    def stop(self):
        self.run("down")


class Supervisord:
    def __init__(self, folder, commands):
        folder.mkdir()
        self.folder = folder
        self._count = len(commands)
        (folder / "supervisord.conf").write_text(
            "[supervisord]\nnodaemon=true\nsilent=true\n"
            "logfile=%(here)s/log\npidfile=%(here)s/pid\nchildlogdir=%(here)s\n"
            "[unix_http_server]\nfile=%(here)s/socket\n"
            "[supervisorctl]\nserverurl=unix://%(here)s/socket\n"
            "[rpcinterface:supervisor]\n"
            "supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n"
            + "".join(
                f"[program:{name}]\ncommand={shlex.join(command)}\nstartsecs=0\n"
                f"stdout_logfile=%(here)s/{name}.out\n"
                for name, command in commands.items()
            )
        )

    def start(self):
        command = [program("supervisord"), "-c", "supervisord.conf"]
        self._process = subprocess.Popen(command, cwd=self.folder)
        log = self.folder / "log"
        until(lambda: log.exists() and log.read_text().count("RUNNING") == self._count)

    def status(self):
        return seconds_of(
            [program("supervisorctl"), "-c", "supervisord.conf", "status"], self.folder
        )

    def pids(self):
        return [self._process.pid]

    def captured(self, name):
        total = 0
        for file in self.folder.glob(f"{name}.out*"):
            with contextlib.suppress(FileNotFoundError):  # It is being rotated.
                total += file.stat().st_size
        return total

    def stop(self):
        self._process.terminate()
        self._process.wait()


@contextlib.contextmanager
def running(supervisor):
    try:
        supervisor.start()
        yield supervisor
        supervisor.stop()
    finally:
        kill_all_in(supervisor.folder)
