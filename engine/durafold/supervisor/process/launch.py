"""Turns a spec into what the guardian is told to execute, and as whom."""

import contextlib
import grp
import os
import pwd
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from durafold import replace
from durafold.os import surroundings
from durafold.supervisor.process import colours, environment
from durafold.supervisor.process.specs import Bounds, Spec

SHELL = ["/bin/sh", "-c"]

_DEFAULTS = {"PYTHONUNBUFFERED": "1"}
"""Python holds back what it prints to a pipe, and loses that when it is killed."""

_OURS = re.compile(r"DURAFOLD_(PID|PORT_\w+)")
_REFERENCE = re.compile(r"\$\{(PORT|DURAFOLD_\w+)\}")

# `(?>(?:x)*)` stands for a possessive group, which mismatches before Python 3.11.5.
# One program with its arguments and redirections, and nothing that the shell has to stay for.
_ONE_PROGRAM = re.compile(
    r"""\s*([\w/.~][\w/.~+-]*+)(?=\s|\Z)"""
    r"""(?>(?:>&\d|[^\n;&|()#'"\\]|'[^']*+'|"(?>(?:[^"\\]|\\.)*)"|\\.)*)\s*""",
    re.DOTALL,
)
# What may come before it: `cd app && ` and `NAME=value `.
_WORD = r"""(?:\$\{\w+\}|[^\s;&|()<>#'"\\{]|'[^']*+'|"(?>(?:\$\{\w+\}|[^"\\{])*)")"""
_PREAMBLE = re.compile(
    rf"\s*+(?:cd[ \t]++(?>{_WORD}+)[ \t]*+&&\s*+)?"
    rf"(?>(?:[A-Za-z_][A-Za-z0-9_]*+=(?>{_WORD}*)[ \t]++)*)"
)
_SHELL_WORDS = re.compile(
    r"\.|alias|bg|break|builtin|case|cd|command|continue|declare|echo|eval|exec|exit|export|false"
    r"|fg|for|getopts|hash|if|jobs|kill|let|local|printf|pwd|read|readonly|return|set|shift|source"
    r"|test|time|times|trap|true|type|ulimit|umask|unalias|unset|until|wait|while"
)


class Unlaunchable(Exception):
    """Its text is safe for the event log."""


class Place(NamedTuple):
    """What durafold tells one generation about itself."""

    replica: int | None = None
    port: int | None = None
    neighbours: tuple[tuple[str, int], ...] = ()
    """The names and ports of the processes that it comes after."""
    pid: int | None = None
    """Of its child, for a hook or a probe."""
    verbatim: bool = False
    """Nothing in its arguments and variables is to be filled in."""
    task: bool = False
    """It is meant to end, so it must not wait for an answer to a prompt."""
    name: str | None = None
    """As in the config: without its release or its replica's number."""
    release_path: str | None = None
    revision: str | None = None
    one_off: bool = False
    """It has its caller's terminal or pipes, so it can tell for itself whether to use colours."""

    @property
    def is_service(self) -> bool:
        """As opposed to a task, a job, a hook or a probe."""
        return not self.task and not self.verbatim and self.pid is None


class Launcher(NamedTuple):
    open_files: int
    control_socket: str
    for_jobs: Bounds = Bounds()

    def orders(self, spec: Spec, place: Place, argv: list[str] | None = None) -> dict[str, Any]:
        """`argv` stands in for the spec's."""
        if spec.root:
            spec = self.for_jobs.around(spec)
        user, profile = _account(spec.user) if spec.user else (None, {})
        handed_down = surroundings.of_children()
        try:
            variables = self._variables(spec, place, handed_down.variables, profile)
        except environment.EnvFileError as error:
            # A stop hook that did not run would cost the child the work that it has in hand.
            if place.pid is None or not (started := _started_with(place.pid)):
                raise Unlaunchable(environment.why_unusable(error, spec.env_files)) from None
            bare = replace(spec, env_file=None, shared_env_files=())
            below = self._variables(bare, place, handed_down.variables, profile)
            variables = {**below, **started, "DURAFOLD_PID": str(place.pid)}
        argv = argv or spec.argv
        if place.verbatim:
            pass
        elif argv[:2] == SHELL and len(argv) > 2:  # It expands variables itself.
            argv = [*SHELL, without_shell_in_between(argv[2]), *argv[3:]]
        else:
            argv = [expand(argument, variables) for argument in argv]
        return {
            "argv": argv,
            "cwd": spec.cwd,
            "env": variables,
            "user": user,
            "open_files": self.open_files,
            "umask": handed_down.umask,
            "limits": handed_down.limits,
            "endless_stdin": place.is_service,
            "root": spec.root,
            **({} if spec.umask is None else {"own_umask": spec.umask}),
            **({"own_limits": spec.rlimits} if spec.rlimits else {}),
        }

    def _variables(
        self, spec: Spec, place: Place, inherited: Mapping[str, str], profile: Mapping[str, str]
    ) -> dict[str, str]:
        owned = environment.Owned(
            host=spec.host,
            region=spec.region,
            socket=spec.socket,
            db=spec.db,
            release=spec.release,
            replica=place.replica,
            port=place.port,
            control_socket=self.control_socket,
            purge=spec.purge,
            process=place.name,
            release_path=place.release_path,
            revision=place.revision,
        )
        ours = {port_variable(name): str(port) for name, port in place.neighbours}
        if place.pid is not None:
            ours["DURAFOLD_PID"] = str(place.pid)
        known = {name: value for name, value in owned.variables().items() if value} | ours
        shared, own = (
            it if place.verbatim else it._replace(env=_expanded(it.env, known))
            for it in tables(spec)
        )
        given = {**profile, "PWD": spec.cwd, **ours}
        built = environment.build(inherited, shared, own, owned, given).variables
        is_shown = not (place.verbatim or place.one_off) and place.pid is None
        built = colours.with_colours(built, is_shown)
        return _DEFAULTS | {k: v for k, v in built.items() if not _OURS.fullmatch(k)} | ours


def _expanded(env: Mapping[str, str], known: Mapping[str, str]) -> dict[str, str]:
    return {name: expand(value, known) for name, value in env.items()}


def _started_with(pid: int) -> dict[str, str] | None:
    """A child's variables, unless it has cleared them or written its title over them."""
    with contextlib.suppress(OSError):
        if "DURAFOLD_CONTROL_SOCKET" in (variables := surroundings.variables_of(pid)):
            return variables
    return None


def without_shell_in_between(line: str) -> str:
    """Some shells stay as the parent of their only command, and would get its signals."""
    start = preamble.end() if (preamble := _PREAMBLE.match(line)) else 0
    found = None if line[start:][:1].isspace() else _ONE_PROGRAM.fullmatch(line, start)
    plain = found and not _SHELL_WORDS.fullmatch(found[1]) and not re.search(r"`|\$\(", line)
    return f"{line[:start].lstrip()}exec {line[start:]}" if plain else line


def ignored(config: Mapping[str, str], file: Mapping[str, str]) -> list[str]:
    """The names that these layers set in vain."""
    owned = environment.Owned().variables()
    return sorted(name for name in {*config, *file} if name in owned or _OURS.fullmatch(name))


def tables(spec: Spec) -> tuple[environment.Table, environment.Table]:
    """The shared one, and its own."""
    shared = environment.Table(spec.shared_env, spec.shared_env_files, spec.shared_withhold)
    return shared, environment.Table(spec.env, spec.own_env_files, spec.withhold)


def port_variable(name: str) -> str:
    return "DURAFOLD_PORT_" + re.sub(r"\W", "_", name).upper()


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Fills in `${PORT}` and `${DURAFOLD_...}`. All other text is the program's own business."""
    return _REFERENCE.sub(lambda reference: variables.get(reference[1], reference[0]), text)


def _account(written: str) -> tuple[dict[str, Any] | None, dict[str, str]]:
    """The ids to take on, unless we have them, and the variables that a login would set."""
    name, _, group = written.partition(":")
    try:
        entry = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except KeyError:
        entry = None
    if entry is None and not (name.isdecimal() and group):
        raise Unlaunchable(f"there is no user {name}")
    uid = entry.pw_uid if entry else int(name)
    try:
        if group:
            gid = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
        else:
            gid = entry.pw_gid if entry else uid
    except KeyError:
        raise Unlaunchable(f"there is no group {group}") from None
    profile = {"HOME": "/", "USER": name, "LOGNAME": name}
    if entry:
        profile = {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}
    if (uid, gid) == (os.geteuid(), os.getegid()):
        return None, profile
    if os.geteuid() != 0:
        raise Unlaunchable(f"only a supervisor that is root can run it as {written}")
    groups = os.getgrouplist(entry.pw_name, gid) if entry else [gid]
    return {"uid": uid, "gid": gid, "groups": groups}, profile
