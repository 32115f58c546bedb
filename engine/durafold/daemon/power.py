"""`up` and `down`, as the command carries them out: they start an owner when there is none."""

import contextlib
import os
import resource
import select
import subprocess
import time
from typing import Any

import msgspec

from durafold import Error, Refused, StorageError
from durafold.daemon.client import PATIENCE, POLL, Client, NoAnswer
from durafold.daemon.launching import Orders, owner_argv
from durafold.daemon.plan import Plan, Settings
from durafold.daemon.protocol import Status
from durafold.machines.process.state import Foreigner
from durafold.system import daemons, identity, layout

_DESCRIPTORS_PER_PROCESS = 3
_SPARE_DESCRIPTORS = 100


class OwnerFailed(Error):
    code = "owner_failed"


class _AlreadyDown(Exception):
    pass


class Switch:
    def __init__(self, client: Client, settings: Settings | None = None) -> None:
        self._client = client
        # Without a config to go by, the owner keeps all history.
        self._settings = settings or Settings()
        self._candidate: subprocess.Popen[bytes] | None = None
        self._complaint = os.memfd_create("complaint")

    def up(self, plan: Plan) -> Status:
        require_descriptors(sum(it.policy.replicas or 1 for it in plan.services.values()))
        return self._ask("up", id=os.urandom(16).hex(), plan=plan)

    def adopt(self, plan: Plan, name: str, foreigner: Foreigner) -> Status:
        """It starts no other process: that one's predecessor may have yet to be adopted."""
        return self._ask("adopt", id=os.urandom(16).hex(), plan=plan, name=name, process=foreigner)

    def _ask(self, command: str, **given: Any) -> Status:
        _require_pidfds()
        _make_data_dir(self._client.data_dir)
        arguments = msgspec.to_builtins(given)
        while True:
            self._client.await_owner(lambda: self._launch({"command": command, **arguments}))
            try:
                status: Status = self._client.ask_once(command, **arguments)
                self._await_loser()
                return status
            except NoAnswer:
                pass
            except Refused as refusal:
                if refusal.code != "going_down":
                    raise
            time.sleep(POLL)

    def down(self) -> bool:
        """Returns when nothing is left: False if nothing had been there."""
        client = self._client
        if self._is_down():
            return False
        with contextlib.suppress(_AlreadyDown):
            while True:
                client.await_owner(lambda: self._launch({"command": "down"}))
                pid = client.holder("owner")
                leaving = identity.read_stat(pid) if pid else None
                with contextlib.suppress(NoAnswer):
                    client.ask_once("down")
                    if leaving:
                        self._await_exit(leaving)
                    break
                time.sleep(POLL)
        self._await_loser()
        self._await_latecomers()
        return True

    def _await_latecomers(self) -> None:
        """An owner or guardian that a survivor started too late finds out, and goes by itself."""
        deadline = time.monotonic() + PATIENCE
        while self._client.has_survivor() and time.monotonic() < deadline:
            if self._client.status()["supervisor"] == "up":  # It is a later `up`'s.
                return
            time.sleep(POLL)

    def _await_exit(self, owner: identity.Stat) -> None:
        if (pidfd := identity.open_pidfd(owner.pid, owner.start_ticks)) is not None:
            poll = select.poll()
            poll.register(pidfd, select.POLLIN)
            poll.poll(PATIENCE * 1000)
            os.close(pidfd)

    def _await_loser(self) -> None:
        """An owner that we started in vain must not act on its request after we have returned."""
        candidate = self._candidate
        while candidate and candidate.poll() is None:
            if self._client.holder("owner") == candidate.pid:
                return
            time.sleep(POLL)

    def _is_down(self) -> bool:
        return not self._client.has_survivor() and self._client.status()["supervisor"] == "down"

    def keep_up(self) -> bool:
        """Brings an owner back if nobody else is left to. False once the supervisor is down."""
        if self._candidate is not None:
            self._candidate.poll()
        if not self._client.has_survivor():
            try:
                self._launch(None)
            except _AlreadyDown:
                return False
        return True

    def _launch(self, request: dict[str, Any] | None) -> None:
        """Starts an owner, unless the last one started here is still on its way."""
        if self._candidate is not None:
            if (status := self._candidate.poll()) is None:
                return
            self._candidate = None
            if status > 0 and status != daemons.ALREADY_DOWN:
                self._report_failure(status)
        command = request["command"] if request else None
        if command in ("down", None) and self._is_down():
            raise _AlreadyDown
        orders = Orders(self._settings, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        os.ftruncate(self._complaint, 0)
        os.lseek(self._complaint, 0, os.SEEK_SET)
        cause = f"{command} by pid {os.getpid()}, uid {os.geteuid()}"
        given = request and {"request": request, "cause": cause}
        data_dir = self._client.data_dir
        argv = [*owner_argv(orders), data_dir]
        self._candidate = daemons.launch(argv, data_dir, given, self._complaint)

    def _report_failure(self, status: int) -> None:
        if status == 3:
            self._client.status()  # Meets the same damage, and raises its own error.
        diagnostics = os.path.join(self._client.data_dir, layout.DIAGNOSTICS)
        complaint = os.pread(self._complaint, 4000, 0).decode(errors="replace")
        raise OwnerFailed(complaint or f"the owner exited with status {status}: see {diagnostics}")


def _require_pidfds() -> None:
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, OSError) as error:
        raise Refused(
            "unsupported_system",
            f"the supervisor needs pidfds: Linux 5.3 or later, and a Python built for it ({error})",
        ) from None


def require_descriptors(processes: int) -> None:
    needed = _DESCRIPTORS_PER_PROCESS * processes + _SPARE_DESCRIPTORS
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < needed:
        raise Refused(
            "too_few_descriptors",
            f"{processes} processes need {needed} open files, and the hard limit is {limit}: "
            "raise it (`ulimit -Hn`, or LimitNOFILE in systemd)",
        )


def _make_data_dir(path: str) -> None:
    """A folder that already has other things in it is the user's, and keeps its mode."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        if not os.listdir(path):
            os.chmod(path, 0o700)
            with open(os.path.join(path, ".gitignore"), "w") as file:
                file.write("*\n")
    except OSError as error:
        raise StorageError(f"the data folder {path} can't be made: {error.strerror}") from None
