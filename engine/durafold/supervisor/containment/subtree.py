"""Finds the part of cgroup v2 that was handed to this supervisor, if any was.

Only the config or systemd can hand one over. Being able to write to a group proves nothing: root
can write to all of them, and a user to all below `user@.service`.

systemd 251 and later marks a delegated group; in a user's unit, `systemctl --user` is asked. The
root group can't be a subtree, and a change of `cgroup_root` holds from each process's next start.

The kernel lets no group have both processes and limited groups below it. So the top group's
processes are moved to `supervisor` before the first limit is set, or at the first spawn if the
subtree has the memory controller.
"""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from durafold.kits.cleanup.model import Scope
from durafold.supervisor.containment import cgroups, model
from durafold.supervisor.containment.model import Obstacle, Subtree, controller_of

LEAF = "supervisor"
"""Where the subtree's own processes go: a group that hands controllers down can't have any."""

_MARKS = ("user.delegate", "trusted.delegate")  # systemd sets the first since version 251.
_CONTROL_LEAF = ".control"  # Where systemd runs ExecReload= and the like.
_UNIT = re.compile(r"(?!user@).+\.(service|scope)")  # user@.service is the user's own systemd's.
_MOST_SWEEPS = 10
_SYSTEMCTL_PATIENCE = 3.0


class Site(NamedTuple):
    """One supervisor's place among the cgroups, at one moment."""

    subtree: Subtree | Obstacle
    realm: str

    def path(self, slot: str) -> str | None:
        if isinstance(self.subtree, Obstacle):
            return None
        return cgroups.path_of(self.subtree.path, model.canonical(slot), self.realm)

    def preflight(
        self, slot: str, needs: model.Needs, scope: Scope, generation: str | None
    ) -> model.Verdict:
        path = self.path(slot)
        populated = path is not None and cgroups.is_populated(path)
        return model.judge(needs, scope, generation, self.subtree, populated)


class _Mount(NamedTuple):
    top: PurePosixPath
    """The group that is at the mount point."""
    point: PurePosixPath


def find(configured: str | None, pids: Collection[int], proc: str = "/proc") -> Subtree | Obstacle:
    """`pids` are the supervisor's. Those that have died are passed over. It changes nothing."""
    homes = [home for pid in pids if (home := _home(f"{proc}/{pid}"))]
    unit = _unit(homes[0]) if homes else None
    if configured is None and unit is None:
        return _NOT_DELEGATED
    if not (mounts := _mounts(proc)):
        return Obstacle("unsupported_kernel", "cgroup v2 is not mounted")
    if configured is not None:
        path = os.path.realpath(configured)
        name = _translate(PurePosixPath(path), [(it.point, it.top) for it in mounts])
        if name is None or not os.path.isdir(path):
            return Obstacle("no_delegation", "cgroup_root is not an existing group of cgroup v2")
    else:
        assert unit is not None
        name, place = unit, _translate(unit, mounts)
        if place is None or not (_is_marked(path := str(place)) or _user_manager_says(unit)):
            return _NOT_DELEGATED
    try:
        if obstacle := _flaw(path):
            return obstacle
        controllers = tuple(cgroups.read(path, "cgroup.controllers").split())
        full = _is_full(path)
    except OSError as error:
        return Obstacle("no_delegation", f"the subtree can't be read: {error.strerror}")
    if not homes or not all(home.is_relative_to(name) for home in homes):
        return Obstacle(
            "outside_subtree",
            "the supervisor runs outside its delegated subtree: "
            "run `durafold down`, then `durafold up` from within it",
        )
    return Subtree(path, "systemd" if configured is None else "config", controllers, full)


def follow(configured: str | None, pid: int) -> None:
    """Moves this process to the group of `pid`, if only that one is in the subtree."""
    subtree, ours = find(configured, [pid]), find(configured, [pid, os.getpid()])
    if isinstance(subtree, Subtree) and subtree != ours and (home := _home(f"/proc/{pid}")):
        with contextlib.suppress(OSError):  # Entering may take root. `doctor` then tells.
            cgroups.write(str(_translate(home, _mounts("/proc"))), "cgroup.procs", "0")


_NOT_DELEGATED = Obstacle(
    "no_delegation",
    "no cgroup subtree was handed over: set cgroup_root, or Delegate=yes in the systemd unit",
)


def _flaw(path: str) -> Obstacle | None:
    if not os.path.exists(f"{path}/cgroup.events"):
        return Obstacle(
            "no_delegation", "cgroup_root is the whole machine's root group: make one below it"
        )
    if not os.path.exists(f"{path}/cgroup.kill"):
        return Obstacle("unsupported_kernel", "the kernel lacks cgroup.kill, new in Linux 5.14")
    if not all(os.access(it, os.W_OK) for it in (path, f"{path}/cgroup.procs")):
        return Obstacle("no_delegation", "the supervisor's user can't write to the subtree")
    if (kind := cgroups.read(path, "cgroup.type").strip()) != "domain":
        return Obstacle("cannot_prepare", f"the subtree's cgroup.type is {kind!r}, not 'domain'")
    return None


def _is_full(path: str) -> bool:
    most = cgroups.read(path, "cgroup.max.descendants").strip()
    count = re.search(r"nr_descendants (\d+)", cgroups.read(path, "cgroup.stat"))
    if most != "max" and count and int(count[1]) >= int(most):
        return True
    return cgroups.read(path, "cgroup.max.depth").strip() == "0"


def _home(process: str) -> PurePosixPath | None:
    """A process's group, as its cgroup namespace names it."""
    with contextlib.suppress(OSError):
        for line in cgroups.read(process, "cgroup").split("\n"):
            if line.startswith("0::"):
                return PurePosixPath(line[3:])
    return None


def _unit(home: PurePosixPath) -> PurePosixPath | None:
    """Never further up: a process that is deeper in was put there by the subtree's real manager."""
    unit = home.parent if home.name in (LEAF, _CONTROL_LEAF) else home
    return unit if _UNIT.fullmatch(unit.name) and ".." not in unit.parts else None


def _is_marked(path: str) -> bool:
    for mark in _MARKS:
        with contextlib.suppress(OSError):
            if os.getxattr(path, mark) == b"1":
                return True
    return False


@functools.cache
def _user_manager_says(unit: PurePosixPath) -> bool:
    """A user's own systemd leaves no mark, so it is asked, once."""
    if f"user@{os.geteuid()}.service" not in unit.parts:
        return False
    question = ["systemctl", "--user", "show", "--property=Delegate,ControlGroup", "--", unit.name]
    try:
        answer = subprocess.run(question, capture_output=True, timeout=_SYSTEMCTL_PATIENCE).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return {"Delegate=yes", f"ControlGroup={unit}"} <= set(os.fsdecode(answer).split("\n"))


def _mounts(proc: str) -> list[_Mount]:
    """The latest first, since it hides an earlier one at the same point."""
    mounts = []
    for line in cgroups.read(f"{proc}/self", "mountinfo").split("\n"):
        if " - cgroup2 " in line:
            mounts.append(_Mount(*map(_unescape, line.split(" ")[3:5])))
    return mounts[::-1]


def _unescape(field: str) -> PurePosixPath:
    return PurePosixPath(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))


def _translate(
    path: PurePosixPath, pairs: Iterable[tuple[PurePosixPath, PurePosixPath]]
) -> PurePosixPath | None:
    moved = (new / path.relative_to(old) for old, new in pairs if path.is_relative_to(old))
    return next(moved, None)


def hand_down(subtree: Subtree, files: Iterable[str]) -> None:
    """Gives the subtree's groups these control files, as far as it has their controllers."""
    wanted = set(map(controller_of, files)).intersection(subtree.controllers)
    if wanted := wanted.difference(cgroups.read(subtree.path, "cgroup.subtree_control").split()):
        # Always first. With processes left the kernel refuses `memory`, but it accepts `pids`
        # and `cpu`, and then lets nothing join a group below.
        vacate(subtree.path)
        request = " ".join(f"+{name}" for name in sorted(wanted))
        cgroups.write(subtree.path, "cgroup.subtree_control", request)


def vacate(path: str) -> None:
    leaf = f"{path}/{LEAF}"
    for _ in range(_MOST_SWEEPS):  # They may fork meanwhile.
        # A process of another pid namespace is listed as 0, which would mean the writer.
        pids = [pid for pid in cgroups.read(path, "cgroup.procs").split() if pid != "0"]
        if not pids:
            break
        with contextlib.suppress(FileExistsError):
            os.mkdir(leaf, 0o755)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                cgroups.write(leaf, "cgroup.procs", pid)
    if cgroups.read(path, "cgroup.procs").strip():
        raise OSError(0, "some processes can't be moved out of the subtree's top group")
