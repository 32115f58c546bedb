"""The config that does what a supervisord.conf does, and a note on each thing that it does not."""

import itertools
import os
import re

from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.config.plan import MOST_PROCESSES
from durafold_projections.init import programs
from durafold_projections.init import supervisord_file as ini
from durafold_projections.init.draft import Draft, Note, Table
from durafold_projections.init.programs import Program, Section, boolean, integer
from durafold_projections.init.supervisord_file import Unreadable

_PRIORITY = 999
_MOST_AFTER = 256
_LONGEST_NAME = 64
_MINIMUMS = {"minfds": ("open_files", 1024), "minprocs": ("processes", 200)}
_CONTROL = "`durafold` has its own socket, which [control] can move or open to a group"
_SECTIONS = {
    "eventlistener": "event listeners. See [alert.NAME] for failures, `schedule` for ticks and "
    "`memory` for memmon",
    "fcgi-program": "left out, since no socket is handed to a program. Let it bind its own",
    "inet_http_server": "there is no web page or XML-RPC: see `durafold status`, `top`, `metrics`",
    "unix_http_server": _CONTROL,
}
_NOT_NEEDED = ("supervisorctl", "rpcinterface:supervisor")
_OF_THE_DAEMON = re.compile(
    "log(file|level).*|pidfile|childlogdir|nocleanup|silent|identifier|strip_ansi"
)

_Rank = tuple[int, int]
"""The priority of a program's group, and its own."""


def convert(file: str, folder: str) -> Draft:
    """`folder` is the config's. supervisord is taken to have been started in the present one."""
    return _Conversion(ini.Source(file), folder).draft


class _Conversion:
    def __init__(self, source: ini.Source, folder: str) -> None:
        self.draft = Draft(source.files)
        self._source = source
        self._known: dict[str, str | int] = {"host_node_name": ini.reference(ini.HOST_NAME)}
        self._shared: dict[str, str] = {}
        self._inherited: Table = {}
        self._home = "" if os.path.samefile(folder, ".") else os.getcwd()
        self._ranks: dict[str, _Rank] = {}
        self._count = 0
        self._suffixes: dict[str, int] = {}
        for pattern in source.unmatched:
            self._note("[include] files", f"no file matches {pattern}")
        for path in source.nested:
            self._note(path, "its own [include], which supervisord does not follow either")
        if "supervisord" in source.sections:
            self._daemon(Section(source.sections["supervisord"], self._known))
        groups = self._groups()
        for title in source.sections:
            kind, _, name = title.partition(":")
            if kind == "program":
                for group, priority in groups.get(name) or [(name.strip(), None)]:
                    self._program(title, name.strip(), group, priority)
            elif kind not in ("supervisord", "group") and title not in _NOT_NEEDED:
                self._note(f"[{title}]", _SECTIONS.get(kind, "durafold has no such section"))
        self._order()
        if not self.draft.processes:
            why = "".join(f"\n{note}" for note in self.draft.notes[:20])
            raise ConfigError(f"{source.files[0]}: it has no [program:NAME] to carry over{why}")

    def _note(self, place: str, text: str, process: str | None = None) -> None:
        self.draft.notes.append(Note(place, text, process))

    def _close(self, title: str, section: Section, process: str | None = None) -> None:
        for key, text in section.notes.items():
            self._note(f"[{title}] {key}", text, process)
        if left := [key for key in section.left if key not in self._source.inherited]:
            self._note(f"[{title}] {', '.join(left)}", "durafold has no such key", process)

    def _daemon(self, section: Section) -> None:
        top = self.draft.top
        try:  # supervisord expands this one twice.
            found = ini.variables(ini.expand(section.text("environment"), self._known))
        except Unreadable as problem:
            file = self._source.files[0]
            raise ConfigError(f"{file}: [supervisord] environment: {problem}") from None
        self._shared = programs.without_inherited(found)
        self._known |= {f"ENV_{name}": value for name, value in self._shared.items()}
        sources = {name for it in self._shared.values() for name in ini.references(it)}
        if both := sorted(
            it for it in sources & self._shared.keys() if _is_plain(self._shared[it])
        ):
            section.notes["environment"] = f"the inherited ${both[0]}, which `env` now hides"
        if env := {k: v for k, v in self._shared.items() if not programs.is_late(k, v)}:
            top["env"] = env
        if (user := section.get("user", programs.user, "root")) not in ("root", "0"):
            self._inherited["user"] = user
        if section.is_lost("user"):
            self._inherited["autostart"] = False
            section.notes["user"] += ". So each process has `autostart = false`"
        umask, home = section.get("umask", programs.umask, "022"), section.get("directory", str, "")
        if not section.get("nodaemon", boolean, False):
            top["umask"] = umask
            self._home = os.path.join(self._home, os.path.expanduser(home)) if home else self._home
        elif idle := [key for key in ("umask", "directory") if key in section.written]:
            section.notes[", ".join(idle)] = "with nodaemon, supervisord does not apply that either"
        for key, (limit, usual) in _MINIMUMS.items():
            if (least := section.get(key, integer, usual)) > usual:
                top.setdefault("limits", {})[limit] = {"at_least": least}
        if own := list(filter(_OF_THE_DAEMON.fullmatch, section.left)):
            section.notes[", ".join(own)] = "durafold keeps its own files in its data folder"
            section.left = {key: None for key in section.left if key not in own}
        self._close("supervisord", section)

    def _groups(self) -> dict[str, list[tuple[str, int | None]]]:
        """By program, the name and the priority of each group that has it. Each runs a copy."""
        groups: dict[str, list[tuple[str, int | None]]] = {}
        for title, written in self._source.sections.items():
            if title.startswith("group:"):
                section = Section(written, self._known)
                priority = section.get("priority", integer, _PRIORITY)
                names = [it.strip() for it in section.get("programs", str, "").split(",")]
                for name in dict.fromkeys(names):
                    groups.setdefault(name, []).append((title[6:].strip(), priority))
                advice = f"there are no groups: a verb takes several names, `{' '.join(names)}`"
                self._note(f"[{title}]", advice)
                self._close(title, section)
        return groups

    def _program(self, title: str, name: str, group: str, group_priority: int | None) -> None:
        known = {**self._known, "program_name": name, "group_name": group}
        program = Program(self._source.sections[title], known)
        priority = program.get("priority", integer, _PRIORITY)
        try:
            tables = program.tables(name, self._shared, self._inherited, self._home)
        except Unreadable as problem:
            self._note(f"[{title}]", f"the whole program, since {problem}")
            return
        self._count += sum(table.get("replicas", 1) for table in tables.values())
        if self._count > MOST_PROCESSES:
            raise ConfigError(f"{self._source.files[0]}: over {MOST_PROCESSES:,} processes")
        names = []
        for wanted, table in tables.items():
            names.append(given := self._free_name(wanted))
            self.draft.processes[given] = table
            self._ranks[given] = priority if group_priority is None else group_priority, priority
            if given != wanted:
                self._note(f"[{title}]", f"its name, which is now {given}", given)
        self._close(title, program, names[0])

    def _free_name(self, wanted: str) -> str:
        name = stem = re.sub(r"^[.-]|[^\w.-]", "_", wanted, flags=re.ASCII)[:_LONGEST_NAME] or "_"
        while name in self.draft.processes:
            self._suffixes[stem] = number = self._suffixes.get(stem, 1) + 1
            name = f"{stem[: _LONGEST_NAME - 5]}-{number}"
        return name

    def _order(self) -> None:
        """Each comes after those of the next lower priority that are meant to keep running."""
        tables, rank = self.draft.processes, self._ranks.__getitem__
        levels = [list(names) for _, names in itertools.groupby(sorted(tables, key=rank), rank)]
        earlier: list[str] = []
        for names in levels:
            for name in names if earlier else ():
                tables[name]["after"] = earlier
            lasting = [name for name in names if _lasts(tables[name])][:_MOST_AFTER]
            for name in () if names is levels[-1] else names:
                if name not in lasting and tables[name].get("autostart", True):
                    text = "nothing comes `after` it, since its failure would hold that up"
                    self._note(f"the priority of {name}", text, name)
            earlier = lasting or earlier
        if any("after" in table for table in tables.values()):
            self._note(
                "priority",
                "an order that waits for nothing. It became `after`, which holds up a start for as "
                "long as the earlier process is down",
            )


def _is_plain(value: str) -> bool:
    return not ini.references(value)


def _lasts(table: Table) -> bool:
    return bool(table.get("autostart", True)) and "task" not in table
