"""Starts an owner for a command, and tells what became of it."""

import contextlib
import os
import resource
import subprocess
from collections.abc import Iterator
from typing import Any, Literal

from durafold import Error
from durafold.os import syscalls
from durafold.os.processes import identity
from durafold.supervisor import layout
from durafold.supervisor.config.plan import Settings
from durafold.supervisor.control.client import Client
from durafold.supervisor.guardian import daemons
from durafold.supervisor.owner import launching
from durafold.supervisor.owner.model import Authority
from durafold.supervisor.owner.runtimes import copying
from durafold.supervisor.owner.runtimes import files as runtime_files
from durafold.toolkit import require_own

Fate = Literal["candidate", "had_its_turn", "found_it_down"]
"""Of the last owner started: it is a candidate; it was one, and has made way or was not needed; or
it was brought back in vain."""


class OwnerFailed(Error):
    code = "owner_failed"


class OwnerLauncher:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self.settings = settings
        self.last: Fate | None = None
        self._survey: runtime_files.Survey | None = None
        self._holds = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._complaint = syscalls.memfd_create("complaint")
        self._diagnostics = os.path.join(client.data_dir, layout.DIAGNOSTICS)
        self._diagnosed = 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A copy of the runtime that is made within the block is not pruned before its end."""
        try:
            with self._holds:
                yield
        finally:
            self._survey = None
            self.last = None

    def authority(self) -> Authority:
        """That of the owners that it starts. Their copy of the runtime is made, or mended."""
        if self._survey is None:
            survey = runtime_files.survey()
            self._holds.enter_context(copying.installed(self._client.data_dir, survey))
            self._survey = survey
        return launching.authority_of(self.settings, self._survey.digest)

    @property
    def pid(self) -> int | None:
        """Of the last one started, while it lives."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def start(self, request: dict[str, Any] | None, candidate: bool = False) -> None:
        """Without a request it brings back the owner that the log names."""
        data_dir, argv, given = self._client.data_dir, None, None
        require_own(data_dir)
        if request is None:
            argv = launching.revival_argv(data_dir)
        else:
            cause = f"{request['command']} by pid {os.getpid()}, uid {os.geteuid()}"
            given = {"request": request, "cause": cause, "candidate": candidate}
        if argv is None:
            orders = launching.Orders(self.settings, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
            argv = launching.owner_argv(orders, self.authority().runtime)
        self.last = "candidate" if candidate else None
        os.ftruncate(self._complaint, 0)
        os.lseek(self._complaint, 0, os.SEEK_SET)
        with contextlib.suppress(OSError):
            self._diagnosed = os.path.getsize(self._diagnostics)
        self._process = daemons.launch([*argv, data_dir], data_dir, given, self._complaint)

    def check(self, mind_signals: bool) -> None:
        """Raises if the last one started has failed."""
        if self._process is None or (status := self._process.poll()) is None:
            return
        pid, self._process = self._process.pid, None
        if status == daemons.ALREADY_DOWN:
            self.last = "found_it_down"
        else:
            self.last = "had_its_turn" if self.last == "candidate" and status == 0 else None
        if status in (0, daemons.ALREADY_DOWN) or (status < 0 and not mind_signals):
            return
        if status == 3:
            launching.logged(self._client.data_dir)  # Meets the same damage, and raises its error.
        ending = f"code {status}, no signal"
        if status < 0:
            ending = f"no code, signal {identity.signal_name(-status)}"
        line = f"the new owner, pid {pid}, exited before it was ready ({ending})"
        if complaint := os.pread(self._complaint, 4000, 0).decode(errors="replace"):
            raise OwnerFailed(f"{complaint}\n{line}")
        if words := self._last_words():
            line += f": {words}\nThe rest is in {self._diagnostics}"
        raise OwnerFailed(line)

    def _last_words(self) -> str:
        with contextlib.suppress(OSError), open(self._diagnostics, "rb") as file:
            file.seek(max(self._diagnosed, os.fstat(file.fileno()).st_size - 1000))
            return file.read(1000).decode(errors="replace").strip().rpartition("\n")[2]
        return ""
