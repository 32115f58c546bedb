"""A program on a real pseudo-terminal."""

import contextlib
import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import time

_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def _take_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A run in the background inherits it ignored.
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


class Terminal:
    def __init__(self, argv, columns=120, rows=30, cwd=None, lead=True, **variables):
        self._master, self.slave = pty.openpty()
        self._received = b""
        self.resize(columns, rows)
        self.modes = termios.tcgetattr(self.slave)
        inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        self.process = subprocess.Popen(
            list(map(str, argv)),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            env={**inherited, "TERM": "xterm", "LC_ALL": "C.UTF-8", **variables},
            cwd=cwd,
            start_new_session=True,
            preexec_fn=_take_terminal if lead else None,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self.slave)

    @property
    def raw(self):
        return self._received.decode(errors="replace")

    @property
    def text(self):
        return _SEQUENCE.sub("", self.raw)

    @property
    def screen(self):
        """The lines of the last whole frame of a program that redraws from the top left."""
        frames = [it for it in self.raw.split("\x1b[H")[1:] if it.endswith(("\x1b[K", "1049l"))]
        return _SEQUENCE.sub("", frames[-1]).split("\r\n") if frames else []

    def resize(self, columns, rows):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def hang_up(self):
        """As when its window is closed."""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self._master)

    def until(self, look):
        deadline = time.monotonic() + 60
        while not (seen := look()):
            assert time.monotonic() < deadline, self.raw[-3000:]
            self._read(0.02)
        return seen

    def wait(self):
        self.until(lambda: self.process.poll() is not None)
        while self._read(0):
            pass
        return self.process.returncode

    def _read(self, seconds):
        with contextlib.suppress(OSError):
            if select.select([self._master], [], [], seconds)[0]:
                self._received += (data := os.read(self._master, 1 << 16))
                return data
        return b""
