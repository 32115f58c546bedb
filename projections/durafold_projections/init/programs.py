"""One `[program:NAME]` section, as the tables of durafold that do the same.

A command is split as supervisord splits it, and becomes a line for the shell only if it refers to
the environment in a way that a list can't. `numprocs` becomes `replicas`, unless the program needs
a padded number or one that does not start at 0: then each copy gets a table of its own.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from durafold.supervisor.config import values
from durafold.supervisor.config.plan import MOST_PROCESSES
from durafold.supervisor.process.config import PROCESS
from durafold_projections.init import supervisord_file as ini
from durafold_projections.init.draft import Table
from durafold_projections.init.supervisord_file import Unreadable

T = TypeVar("T")

_YEAR, _MOST_ATTEMPTS, _MIB = 365 * 86_400, 1_000_000, 1 << 20
_STREAMS = ("stdout", "stderr")
_NUMBERED = ("command", "environment", "directory")
_TO_THE_TERMINAL = re.compile(r"auto|/dev/(stdout|stderr|fd/[12])|/proc/(self|1)/fd/[12]", re.I)
_SHELL_ONLY = re.compile(r"&&?|\|\|?|;|[12]?>>?(&[12])?|<")
_SWITCHES = {
    **dict.fromkeys(
        ("stdout_syslog", "stderr_syslog"), "for syslog, give [output] a `sink` or a `url`"
    ),
    **dict.fromkeys(
        ("stdout_events_enabled", "stderr_events_enabled"), "[output] can pass on every line"
    ),
    "redirect_stderr": "the streams are kept apart, and `durafold logs` shows both",
}


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise Unreadable("it is neither true nor false")
    return text.lower() in ("true", "yes", "on", "1")


def integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text.strip()):
        raise Unreadable("it is no whole number")
    return int(text)


def umask(text: str) -> str:
    if not re.fullmatch("(0o|0*)[0-7]{1,3}", text):
        raise Unreadable("it is no octal mask")
    return f"{int(text, 8):03o}"


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,12})\s*(?:([kmg])b)?", text.lower())
    if not found:
        raise Unreadable("it is no size")
    return int(found[1]) << 10 * " kmg".index(found[2] or " ")


def _restart(text: str) -> str:
    if text.lower() == "unexpected":
        return "on-failure"
    return "always" if boolean(text) else "never"


def _codes(text: str) -> set[int]:
    return set(map(integer, text.split(","))) if text else set()


def _signal(text: str) -> str:
    try:
        return values.stop_signal(text)
    except values.Mistake:
        raise Unreadable("it is no signal") from None


def user(text: str) -> str:
    try:
        return str(PROCESS["user"](text))
    except values.Mistake:
        raise Unreadable("it is no name of a user") from None


class Section:
    """Gives its keys out one by one, and collects what is to be said of them."""

    def __init__(self, written: Mapping[str, str], known: Mapping[str, str | int]) -> None:
        self.written, self.known = written, dict(known)
        self.left = dict.fromkeys(written)
        """The keys that nobody has asked for."""
        self.notes: dict[str, str] = {}

    def text(self, key: str, more: Mapping[str, str | int] | None = None) -> str:
        self.left.pop(key, None)
        return ini.expand(self.written.get(key, ""), {**self.known, **(more or {})})

    def get(self, key: str, read: Callable[[str], T], default: T) -> T:
        """For a value that durafold needs as it loads the config. `default` is supervisord's."""
        if key not in self.written:
            return default
        try:
            text = self.text(key)
            value = read(ini.resolved(text))
        except Unreadable as problem:
            self.notes[key] = f"left out, since {problem}"
            return default
        if names := sorted(ini.references(text) - {ini.HOST_NAME}):
            self.notes[key] = f"a later change of ${names[0]}. It has the present value"
        return value

    def is_lost(self, key: str) -> bool:
        return self.notes.get(key, "").startswith("left out")


class Program(Section):
    def tables(
        self, name: str, shared: Mapping[str, str], inherited: Table, home: str
    ) -> dict[str, Table]:
        """By name. `shared` has supervisord's own variables, and `home` is its working folder."""
        count, first = self.get("numprocs", integer, 1), self.get("numprocs_start", integer, 0)
        if not 1 <= count <= MOST_PROCESSES:
            raise Unreadable(f"numprocs is not from 1 to {MOST_PROCESSES:,}")
        self.known["numprocs"] = count
        self.left.pop("process_name", None)
        rest = self._rules(inherited) | self._output()
        used = " ".join(self.written.get(key, "") for key in _NUMBERED)
        forms = set(re.findall(r"%\(process_num\)(.)", used))
        if count == 1:
            return {name: self._launch(first, shared, home) | rest}
        if not forms or (first == 0 and forms <= {"s", "d"}):
            launch = self._launch(ini.reference(ini.REPLICA), shared, home)
            return {name: launch | {"replicas": count} | rest}
        # Each copy has a number that a replica would not be told.
        return {
            self._name(name, number): self._launch(number, shared, home) | rest
            for number in range(first, first + count)
        }

    def _name(self, name: str, number: int) -> str:
        if "%(process_num)" not in self.written.get("process_name", ""):
            return f"{name}_{number}"
        return ini.resolved(self.text("process_name", {"process_num": number}))

    def _launch(self, number: int | str, shared: Mapping[str, str], home: str) -> Table:
        known: dict[str, str | int] = {"process_num": number}
        key = "environment"
        try:
            own = without_inherited(ini.variables(self.text(key, known)))
            variables = {**shared, **own}
            # The command is expanded after these are set, which a shell can then refer to.
            for name, value in variables.items():
                known[f"ENV_{name}"] = ini.reference(name) if ini.references(value) else value
            directory = self.text(key := "directory", known)
            argv = ini.words(self.text(key := "command", known))
        except Unreadable as problem:
            raise Unreadable(f"its {key} can't be read: {problem}") from None
        self._remark(argv, variables)
        if home and not directory.startswith("/") and not ini.references(directory):
            directory = f"{home}/{directory}".rstrip("/") or "/"
        # durafold owns PORT, and a variable that is made from others takes a shell.
        late = {name: it for name, it in variables.items() if is_late(name, it)}
        sources = {name for it in late.values() for name in ini.references(it)}
        late |= {name: own[name] for name in sources & own.keys()}
        table: Table = {"command": _command(argv, late, directory)}
        if directory and not ini.references(directory):
            table["cwd"] = f"./{directory}" if directory.startswith("~") else directory
        if env := {name: ini.for_a_list(it) for name, it in own.items() if name not in late}:
            table["env"] = env
        return table

    def _remark(self, argv: list[str], variables: Mapping[str, str]) -> None:
        texts = " ".join([*argv, *variables.values()])
        inheriting = " ".join(variables.values()) if "PORT" in variables else texts
        if "PORT" in ini.references(inheriting):
            self.notes["%(ENV_PORT)s"] = "PORT is not inherited: add `port = NUMBER`"
        for name in sorted(ini.split_references(" ".join(argv))):
            if re.search(r"""["'\\]""", variables.get(name, "") + os.environ.get(name, "")):
                self.notes[f"%(ENV_{name})s"] = (
                    "the quotes or backslashes in its value, which are now plain text: "
                    "write those arguments in the command"
                )
        if re.search("supervisorctl|SUPERVISOR_", texts):
            self.notes["command"] = "supervisorctl and the SUPERVISOR_ variables, which it uses"
        elif any(map(_SHELL_ONLY.fullmatch, argv)):
            self.notes["command"] = (
                "a shell. As under supervisord, its && or | or > is a plain argument: "
                "make the command one string if it is meant for a shell"
            )

    def _rules(self, inherited: Table) -> Table:
        table = dict(inherited)
        for key, read in (("user", user), ("umask", umask)):
            if value := self.get(key, read, ""):
                table[key] = value
        if not self.get("autostart", boolean, True):
            table["autostart"] = False
        for key in filter(self.is_lost, ("user", "autostart")):
            table["autostart"] = False
            self.notes[key] += ". So the process has `autostart = false`"
        return table | self._restarts() | self._stop()

    def _restarts(self) -> Table:
        restart = self.get("autorestart", _restart, "on-failure")
        codes = self.get("exitcodes", _codes, {0})
        seconds = min(max(self.get("startsecs", integer, 1), 0), _YEAR)
        retries = max(self.get("startretries", integer, 3), 0)
        if restart == "never":
            if seconds and retries and "startretries" in self.written:
                self.notes["startretries"] = 'with restart = "never", a start is not tried again'
            return {"task": True} if seconds == 0 else {"restart": restart, "task": False}
        if restart == "on-failure":
            restart = restart if 0 in codes else "always"
            if others := ", ".join(map(str, sorted(codes - {0}))):
                self.notes["exitcodes"] = f"an exit with {others} is a failure, and is restarted"
        backoff: Table = {"delay": "1s", "reset_after": f"{seconds}s"}
        if retries < _MOST_ATTEMPTS:
            backoff["attempts"] = retries + 1
        return ({} if restart == "always" else {"restart": restart}) | {"backoff": backoff}

    def _stop(self) -> Table:
        stop: Table = {}
        if (signal := self.get("stopsignal", _signal, "SIGTERM")) != "SIGTERM":
            stop["signal"] = signal
        if (seconds := max(self.get("stopwaitsecs", integer, 10), 0)) != 10:
            stop["timeout"] = f"{seconds}s" if seconds <= _YEAR else "unlimited"
        if self.get("stopasgroup", boolean, False):
            stop["order"] = "at-once"
        if not self.get("killasgroup", boolean, True):
            self.notes["killasgroup"] = "a stop always ends all of a process's descendants"
        return {"stop": stop} if stop else {}

    def _output(self) -> Table:
        for key, advice in _SWITCHES.items():
            if self.get(key, boolean, False):
                self.notes[key] = advice
        files, room = [], 0
        for stream in _STREAMS:
            self.left.pop(key := f"{stream}_logfile", None)
            if not _TO_THE_TERMINAL.fullmatch(self.written.get(key, "auto")):
                files.append(key)
            size = self.get(f"{key}_maxbytes", _size, 0)
            room += size * (max(self.get(f"{key}_backups", integer, 10), 0) + 1)
            if self.get(key := f"{stream}_capture_maxbytes", _size, 0):
                self.notes[key] = "there is no capture mode"
        if files:
            self.notes[", ".join(files)] = "output goes to the data folder: see `durafold logs`"
        return {"output": {"limit": f"{min(-(-room // _MIB), 1 << 30)}MiB"}} if room else {}


def without_inherited(variables: Mapping[str, str]) -> dict[str, str]:
    """`A="%(ENV_A)s"` says nothing, unless durafold would keep A from the process."""
    return {k: v for k, v in variables.items() if v != ini.reference(k) or k == "PORT"}


def is_late(name: str, value: str) -> bool:
    """Whether the command has to set this variable, since `env` can't."""
    return name == "PORT" or ini.for_a_list(value) is None


def _command(argv: list[str], late: Mapping[str, str], directory: str) -> list[str] | str:
    settings = [f"{name}={value}" for name, value in late.items()]
    listed = [ini.for_a_list(it) for it in ["env", *settings, *argv][0 if late else 1 :]]
    if None not in listed and not ini.references(directory):
        return [it or "" for it in listed]
    if not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in late):
        raise Unreadable("its environment makes a variable from others that a shell can't name")
    steps = ["export " + " ".join(map(ini.for_a_shell, settings))] if late else []
    if ini.split_references(" ".join(argv)):
        steps.append("set -f")  # A * in a value names no files.
    if ini.references(directory):
        steps.append(f"cd {ini.for_a_shell(directory)}")
    return " && ".join([*steps, "exec " + " ".join(map(ini.for_a_shell, argv))])
