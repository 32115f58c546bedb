"""`up` and `down`, as the command carries them out: they start an owner when there is none."""

import contextlib
import math
import os
import resource
import subprocess
import time
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from durafold import Error, Refused, StorageError, Stranded, replace
from durafold.os import syscalls
from durafold.os.processes import identity
from durafold.os.surroundings import Surroundings
from durafold.supervisor import layout
from durafold.supervisor.config.plan import MOST_PROCESSES, Plan, Settings
from durafold.supervisor.control.client import PATIENCE, POLL, Client, NoAnswer, given_up
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.guardian import daemons
from durafold.supervisor.instance import shared
from durafold.supervisor.owner import data_folder, launching
from durafold.supervisor.owner.incumbent import Holder
from durafold.supervisor.owner.model import Authority
from durafold.supervisor.owner.runtimes import copying
from durafold.supervisor.owner.runtimes import files as runtime_files
from durafold.supervisor.process import specs
from durafold.supervisor.process.state import Foreigner
from durafold.toolkit import require_own

_DESCRIPTORS_PER_PROCESS = 3
_SPARE_DESCRIPTORS = 100
_MOMENT = 1.0
"""After which an owner that has not answered is judged by the log. That is read once more before
it is given up on, and never in between."""
_MOST_TIMEOUTS = 5
"""That a candidate may have to wait out, one after the other."""
_COURTESY = 5.0
"""How long the candidate of another `up` is left to take a vacant place."""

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


class _AlreadyDown(Exception):
    pass


class Switch:
    def __init__(self, client: Client) -> None:
        self._client = client
        # Without a config to go by, the owner keeps all history.
        self._launcher = OwnerLauncher(client, Settings())

    def up(
        self,
        plan: Plan,
        surroundings: Surroundings | None = None,
        id: str | None = None,
        only: tuple[str, ...] = (),
        for_deploy: bool = False,
    ) -> Status:
        """Starts, reuses or replaces the owner. If nothing ran, the status is `begun_by` `id`."""
        require_descriptors(plan.process_count)
        data_folder.require_same_user(self._client.data_dir)
        given: dict[str, Any] = {"surroundings": surroundings} if surroundings else {}
        given |= {"only": only} if only else {}
        given |= {"for_deploy": True} if for_deploy else {}
        return self._ask("up", plan, id=id or os.urandom(16).hex(), **given)

    def adopt(self, plan: Plan, name: str, foreigner: Foreigner) -> Status:
        """It starts no other process: that one's predecessor may have yet to be adopted."""
        return self._ask("adopt", plan, name=name, process=foreigner)

    def _ask(self, command: str, plan: Plan, **given: Any) -> Status:
        _require_pidfds()
        data_folder.make(self._client.data_dir)
        plan = _with_digest(plan, self._client.data_dir)
        # After the digest, so that adding an instance takes no new owner at the next `up` either.
        plan = replace(plan, instances=shared.with_added(plan.instances, self._client.data_dir))
        self._launcher.settings = plan.settings
        arguments = msgspec.to_builtins({"id": os.urandom(16).hex(), "plan": plan, **given})
        request = {"command": command, **arguments}
        with self._launcher.in_use():
            while True:
                if command != "up":
                    self._client.await_owner(lambda: self._launch(request))
                elif not self._await_authority(request):
                    overtaken: Status = self._client.ask("status")
                    return overtaken
                try:
                    status: Status = self._client.ask_once(command, **arguments)
                    self._await_loser()
                    return status
                except NoAnswer:
                    pass
                except Refused as refusal:
                    if refusal.code not in ("going_down", "authority_changed"):
                        raise
                time.sleep(POLL)

    def _await_authority(self, request: dict[str, Any]) -> bool:
        """Returns once an owner with this config and this code answers.

        False if it has come and gone: `up`s that each insisted would oust each other for ever.
        """
        client, launcher = self._client, self._launcher
        wanted = msgspec.to_builtins(launcher.authority())
        launcher.check(mind_signals=False)  # One that was killed after it had answered.
        began, watched, judge_at = time.monotonic(), None, math.inf
        silence = NoAnswer("the new owner did not get to take its place")
        while True:
            started, pid, unfit = launcher.pid, client.holder("owner"), False
            if pid != watched:
                watched, judge_at = pid, time.monotonic() + _MOMENT
            if started is None:
                launcher.check(mind_signals=True)
            had_its_turn = launcher.last == "had_its_turn"
            try:
                if started in (None, pid):
                    answer = client.ask_once("replace.authority", timeout=_MOMENT)
                    if answer == {"pid": pid, "authority": wanted}:
                        return True
                    if isinstance(answer, dict) and answer.get("pid", pid) != pid:
                        raise NoAnswer("another owner answers on its control socket")
                    if had_its_turn:
                        return False
                    unfit = True
            except Refused as refusal:
                unfit = refusal.code != "going_down"
                began = began if unfit else time.monotonic()
            except NoAnswer as error:
                silence = error
            now = time.monotonic()
            grace = _MOST_TIMEOUTS * launcher.settings.replace_timeout
            is_overdue = now > began + PATIENCE
            if pid and not (started or unfit or had_its_turn) and (is_overdue or now > judge_at):
                unfit, judge_at = self._is_outdated(pid), math.inf
            if now > began + PATIENCE + (grace if started or unfit or had_its_turn else 0):
                raise given_up(pid, silence)
            if started is None:
                vacant = pid is None and (now > began + _COURTESY or not client.holder("candidate"))
                if unfit or vacant:
                    launcher.start(request, candidate=unfit)
            time.sleep(POLL)

    def _is_outdated(self, pid: int) -> bool:
        state = launching.logged(self._client.data_dir)
        if state.pid == pid:
            return state.authority != self._launcher.authority()
        return state.heir is not None

    def down(self, keep: bool = False) -> bool:
        """Returns when nothing is left: False if nothing had been there.

        With `keep`, what `stop` and `scale` said still holds at the next `up`.
        """
        client = self._client
        arguments: dict[str, Any] = {"keep": True} if keep else {}  # An older owner has no `keep`.
        if self._is_down():
            return False
        with self._launcher.in_use(), contextlib.suppress(_AlreadyDown):
            while True:
                client.await_owner(lambda: self._launch({"command": "down", **arguments}))
                with (
                    Holder.find("owner", client.data_dir) as leaving,
                    contextlib.suppress(NoAnswer),
                ):
                    client.ask_once("down", **arguments)
                    if leaving:
                        leaving.ends_within(PATIENCE)
                    break
                time.sleep(POLL)
        self._await_loser()
        self._await_latecomers()
        return True

    def _await_latecomers(self) -> None:
        """An owner or guardian that a survivor started too late finds out, and goes by itself."""
        deadline = time.monotonic() + PATIENCE
        while self._client.has_survivor() and time.monotonic() < deadline:
            with contextlib.suppress(NoAnswer):
                if self._client.ask_once("status", timeout=_MOMENT)["supervisor"] == "up":
                    return  # It is a later `up`'s.
            time.sleep(POLL)

    def _await_loser(self) -> None:
        """An owner that we started in vain must not act on its request after we have returned."""
        while (pid := self._launcher.pid) and self._client.holder("owner") != pid:
            time.sleep(POLL)

    def _is_down(self) -> bool:
        """A plain `up` outlives upgrades. Of a log that it can't read, an owner has to tell."""
        if self._client.has_survivor():
            return False
        if self._launcher.last == "found_it_down":
            return True
        try:
            return bool(self._client.status()["supervisor"] == "down")
        except (*launching.LATER_LOG, Stranded):
            return False

    def keep_up(self) -> bool:
        """Brings an owner back if nobody else is left to. False once the supervisor is down."""
        if self._launcher.pid is None and not self._client.has_survivor():
            try:
                with self._launcher.in_use():
                    self._launch(None)
            except _AlreadyDown:
                return False
        return True

    def _launch(self, request: dict[str, Any] | None) -> None:
        """Starts an owner, unless the last one started here is still on its way."""
        if self._launcher.pid is not None:
            return
        self._launcher.check(mind_signals=False)
        if (request is None or request["command"] == "down") and self._is_down():
            raise _AlreadyDown
        self._launcher.start(request)


def _with_digest(plan: Plan, data_dir: str) -> Plan:
    try:
        digest = specs.digest_of(plan, specs.read_key(data_dir))
    except OSError as error:
        raise StorageError(f"the data folder {data_dir} can't be used: {error.strerror}") from None
    return replace(plan, settings=replace(plan.settings, config_digest=digest))


def _require_pidfds() -> None:
    try:
        os.close(syscalls.pidfd_open(os.getpid()))
    except OSError as error:
        raise Refused(
            "unsupported_platform",
            f"the supervisor needs pidfds: Linux 5.3 or later ({error})",
        ) from None


def require_room(processes: int) -> None:
    if processes > MOST_PROCESSES:
        raise Refused("too_many_processes", f"at most {MOST_PROCESSES:,} may run in all")
    require_descriptors(processes)


def require_descriptors(processes: int) -> None:
    needed = _DESCRIPTORS_PER_PROCESS * processes + _SPARE_DESCRIPTORS
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < needed:
        raise Refused(
            "too_few_descriptors",
            f"{processes} processes need {needed} open files, and the hard limit is {limit}: "
            "raise it (`ulimit -Hn`, or LimitNOFILE in systemd)",
        )
