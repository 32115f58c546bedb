"""A real cgroup for a test to hand over, and a process that SIGKILL can't end."""

import contextlib
import ctypes
import os
import time
import uuid
from pathlib import Path

import pytest

_PTRACE_SEIZE, _PTRACE_DETACH, _PTRACE_O_TRACEEXIT = 0x4206, 17, 0x40
_WALL = 0x40000000


def _mount():
    mounts = Path("/proc/self/mounts").read_text().splitlines()
    return next((Path(line.split()[1]) for line in mounts if line.split()[2] == "cgroup2"), None)


def group_of(pid):
    lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    return next(_mount() / line[4:] for line in lines if line.startswith("0::"))


def groups_in(group):
    return sorted(path for path in Path(group).iterdir() if path.is_dir())


def join(group, pid=0):
    (Path(group) / "cgroup.procs").write_text(str(pid))


@contextlib.contextmanager
def scratch_group(suffix=""):
    """A new group below this process's own. Whatever is in it at the end is killed."""
    if _mount() is None:
        pytest.skip("the kernel's cgroup v2 is not mounted")
    group = group_of(os.getpid()) / f"durafold-test-{uuid.uuid4().hex[:12]}{suffix}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"the kernel gives this user no cgroup: {error.strerror}")
    if not (group / "cgroup.kill").exists():
        group.rmdir()
        pytest.skip("the kernel lacks cgroup.kill")
    try:
        yield group
    finally:
        deadline = time.monotonic() + 40
        while group.exists():
            assert time.monotonic() < deadline, f"{group} can't be removed"
            (group / "cgroup.kill").write_text("1")
            for folder, _, _ in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            time.sleep(0.005)


@contextlib.contextmanager
def unkillable(pid):
    """Traces it, so that once it is killed it stops short of its exit, still in its group."""
    libc = ctypes.CDLL(None, use_errno=True)

    def ptrace(request, data):
        return libc.ptrace(*map(ctypes.c_long, (request, pid, 0, data)))

    if ptrace(_PTRACE_SEIZE, _PTRACE_O_TRACEEXIT):
        pytest.skip(f"the kernel refuses ptrace: {os.strerror(ctypes.get_errno())}")
    try:
        yield
    finally:
        if ptrace(_PTRACE_DETACH, 0):  # Only a stopped process can be let go.
            os.kill(pid, 9)
            os.waitpid(pid, _WALL)
            ptrace(_PTRACE_DETACH, 0)
