"""A Linux of its own, run as a process: user-mode-linux, with systemd as PID 1.

Its root is the host's tree, read-only, so it has this Python and this durafold. It has no network
device. What it writes goes to memory or to a disk image, which lasts through a reboot.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

PATIENCE = 400
ACCOUNT = "shop"
DISK = Path("/run/disk")
"""Where the guest has its disk."""

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_MEMORY = 1 << 30
_SYSTEMD = Path("/lib/systemd")
# Only these, and no generators, so that nothing which the host has installed starts in the guest.
_STOCK_UNITS = [
    "basic.target",
    "final.target",
    "local-fs.target",
    "multi-user.target",
    "network-online.target",
    "reboot.target",
    "shutdown.target",
    "sockets.target",
    "sysinit.target",
    "umount.target",
    "systemd-journald.service",
    "systemd-journald.socket",
    "systemd-reboot.service",
]

_INIT = """#!/bin/sh -e
export PATH={path}
mount -t proc proc /proc
mount -t tmpfs -o mode=755 tmpfs /run
mkdir {disk}
mount -t ext4 /dev/ubda {disk}
mkdir -p {disk}/units /run/etc
cp -a {etc}/. /run/etc
cp -a /etc/alternatives /etc/ld.so.cache /run/etc
chown -R 0:0 /run/etc
mount --bind /run/etc /etc
mount --bind {disk}/units /etc/systemd/system
export SYSTEMD_UNIT_PATH=/etc/systemd/system:/etc/stock SYSTEMD_GENERATOR_PATH=/nonexistent
# An empty `container` overrides what the host's tree may say about running in one.
container= exec {systemd} --system --unit=multi-user.target
"""

_AGENT = """[Unit]
Wants=systemd-journald.service
After=systemd-journald.service
[Service]
Environment="PATH={path}" LANG=C.UTF-8
ExecStart="{python}" -P "{agent}" /dev/tty1
"""


def _program(name, package):
    found = shutil.which(name, path=f"{os.environ['PATH']}:{_PATH}")
    return found or pytest.skip(f"{name} is missing: install Debian's {package}")


def _keep_to_one_core():
    """A system call in the guest switches between two processes, which is slow across cores."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def _place_for_memory(otherwise):
    """The guest's memory is a file that it executes. A container's /dev/shm is unfit for that."""
    shared = os.statvfs("/dev/shm")
    is_fit = shared.f_bavail * shared.f_frsize > _MEMORY and not shared.f_flag & os.ST_NOEXEC
    return "/dev/shm" if is_fit else str(otherwise)


class Guest:
    def __init__(self, folder):
        self._kernel = _program("linux.uml", "user-mode-linux")
        self._mkfs = _program("mkfs.ext4", "e2fsprogs")
        _program("systemctl", "systemd")
        self._folder = folder
        self._has_booted = False

    @contextlib.contextmanager
    def running(self):
        folder = self._folder
        self._prepare()
        ours, theirs = socket.socketpair()
        ours.settimeout(PATIENCE)
        # The kernel's arguments can't be quoted, and one of them names a socket, so keep it short.
        with (
            tempfile.TemporaryDirectory() as short,
            ours,
            open(folder / "console", "ab") as console,
        ):
            os.symlink(folder / "init", f"{short}/init")
            arguments = (
                f"mem={_MEMORY >> 20}M ubd0=image root=/dev/root rootfstype=hostfs rootflags=/ "
                f"ro quiet init={short}/init uml_dir={short} umid=guest ssl=null con=null "
                f"con0=null,fd:1 con1=fd:{theirs.fileno()},fd:{theirs.fileno()}"
            )
            with theirs:
                kernel = subprocess.Popen(
                    [self._kernel, *arguments.split()],
                    cwd=folder,
                    env={"PATH": _PATH, "TMPDIR": _place_for_memory(folder)},
                    stdin=subprocess.DEVNULL,
                    stdout=console,
                    stderr=console,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    preexec_fn=_keep_to_one_core,
                )
            try:
                with ours.makefile("rwb") as self._line:
                    assert self._hear() == "booted"
                    self._has_booted = True
                    yield self
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(kernel.pid, signal.SIGKILL)  # Each guest process is in its group.
                kernel.wait()
                (folder / "image").unlink()

    def _prepare(self):
        folder, etc = self._folder, self._folder / "etc"
        with open(folder / "image", "wb") as image:
            image.truncate(1 << 30)
        subprocess.run([self._mkfs, "-q", folder / "image"], check=True)
        path = f"{Path(sys.executable).parent}:{_PATH}"
        agent = Path(__file__).with_name("agent.py")
        files = {
            "passwd": f"root:x:0:0::/:/bin/sh\n{ACCOUNT}:x:4242:4242::/:/bin/sh\n",
            "group": f"root:x:0:\n{ACCOUNT}:x:4242:\n",
            "hosts": "127.0.0.1 localhost\n",
            "machine-id": "0123456789abcdef0123456789abcdef\n",
            "os-release": "ID=debian\n",
            "systemd/system/.keep": "",
            "systemd/journald.conf": "[Journal]\nStorage=volatile\nReadKMsg=no\n",
            "stock/agent.service": _AGENT.format(path=path, python=sys.executable, agent=agent),
            "stock/multi-user.target.d/agent.conf": "[Unit]\nWants=agent.service\n",
            **{f"stock/{it}": (_SYSTEMD / "system" / it).read_text() for it in _STOCK_UNITS},
        }
        for name, text in files.items():
            (etc / name).parent.mkdir(parents=True, exist_ok=True)
            (etc / name).write_text(text)
        places = {"disk": DISK, "etc": etc, "systemd": _SYSTEMD / "systemd", "path": _PATH}
        quoted = {name: shlex.quote(str(it)) for name, it in places.items()}
        (folder / "init").write_text(_INIT.format(**quoted))
        (folder / "init").chmod(0o755)

    def _hear(self):
        with contextlib.suppress(OSError):
            if line := self._line.readline():
                return json.loads(line)
        console = (self._folder / "console").read_text(errors="replace")
        if not self._has_booted and (refusal := re.search(r".*ptrace.*fail.*", console, re.I)):
            # A sandbox may forbid ptrace, and this guest can't save the registers of some CPUs.
            pytest.skip(f"this machine's kernel can't run user-mode-linux: {refusal[0]}")
        pytest.fail(f"the guest does not answer. Its console ends:\n{console[-5000:]}")

    def _tell(self, *request):
        self._line.write(json.dumps(request).encode() + b"\n")
        self._line.flush()

    def ask(self, *request):
        self._tell(*request)
        return self._hear()

    def run(self, command, status=0):
        """The standard output of a shell command. With `status=None`, any status will do."""
        code, out, err = self.ask("shell", command)
        assert status in (None, code), (command, code, out, err)
        return out

    def write(self, path, text):
        self.ask("write", str(path), text)

    def reboot(self):
        """In order, as `reboot` does it: systemd stops each unit, and the kernel starts anew."""
        before = self.run("cat /proc/sys/kernel/random/boot_id")
        self._tell("shell", "systemctl reboot")
        while self._hear() != "booted":  # The agent may live to answer.
            pass
        assert self.run("cat /proc/sys/kernel/random/boot_id") != before


def until(look, what):
    deadline = time.monotonic() + PATIENCE
    while not (seen := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return seen
