"""The guardian's main loop, and the operations that the package's docstring lists."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any, NoReturn

from durafold.os import files, pacing, surroundings
from durafold.os.processes import identity, tree
from durafold.os.processes.descent import Descent
from durafold.os.processes.identity import Identity
from durafold.os.processes.signalled import Sent, Signalled, deliver
from durafold.os.sockets import Door
from durafold.supervisor import layout, presence
from durafold.supervisor.guardian import OPTIONS, PROTOCOL, daemons, diagnostics, spawn
from durafold.supervisor.guardian.child import Generation, Reply
from durafold.supervisor.guardian.loop import Loop, Peer
from durafold.supervisor.owner.runtimes import copies
from durafold.supervisor.proxy import listeners
from durafold.supervisor.proxy.listeners import Keeper

_PR_SET_CHILD_SUBREAPER = 36
_TICK_WITH_OWNER = 1.0
_TICK_WITHOUT_OWNER = 0.05
_ABANDONED_STOP_TIMEOUT = 10.0

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 5.0
_COURTESY = 5.0
"""How long the candidate of a replacement is left to take the vacant place."""


class _Refusal(Exception):
    pass


class Guardian:
    def __init__(self, role: int, given: dict[str, Any]) -> None:
        """`role` holds the guardian's lock. After an upgrade, `given` is what was handed over."""
        self._role = role
        self._loop = Loop()
        self._realm = identity.realm()
        self._epoch = layout.read_epoch()
        self._owner: Peer | None = None
        self._environment: dict[str, str] | None = None
        self._revival = Revival(given.get("revive", []))
        self._generations: dict[str, Generation] = {}
        self._signalled = Signalled()
        self._own: dict[int, Generation] = {}
        self._wakeup, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._loop.watch(self._wakeup, self._reap)
        # Before any owner asks: it may be dead, and the FIFOs must have a reader all along.
        files.make_folders(layout.CHILDREN)
        for generation, fields in given.get("wards", {}).items():
            with contextlib.suppress(OSError):
                self._restore(generation, fields)
        for generation in os.listdir(layout.CHILDREN):
            with contextlib.suppress(OSError):
                self._recall(generation)
        for descriptor in given.get("spare", ()):
            os.close(descriptor)
        os.write(waker, b"\0")  # A child may have ended during the upgrade.
        self._keeper = listeners.Keeper(self._loop.watch, self._loop.forget)
        for address, descriptor in given.get("sockets", {}).items():
            os.set_inheritable(descriptor, False)
            self._keeper.keep(address, listener := socket.socket(fileno=descriptor))
            listener.setblocking(False)
        self._door = Door(
            layout.GUARDIAN_SOCKET, self._loop.watch, self._loop.forget, self._on_peer
        )
        self._door.open()

    def run(self) -> NoReturn:
        ticked = 0.0
        while True:
            period = _TICK_WITH_OWNER if self._has_owner() else _TICK_WITHOUT_OWNER
            if time.monotonic() - ticked >= period:
                self._tick()
                ticked = time.monotonic()
            self._loop.turn(ticked + period - time.monotonic())
            self._signalled.flush()

    def _has_owner(self) -> bool:
        return self._owner is not None and not self._owner.closed

    def _tick(self) -> None:
        if not self._has_owner() and presence.holder(".", "owner") is None:
            if daemons.where_am_i() is None:
                self._abandon()
            if self._revival.refused and not self._generations:
                self._exit()
            self._revival.attempt()
        self._door.tend()
        self._keeper.door.tend()
        diagnostics.trim()
        for record in self._generations.values():
            for capture in record.captures:
                capture.retry()

    def _on_peer(self, connection: socket.socket) -> None:
        Peer(self._loop, connection, self._serve)

    def _reap(self) -> None:
        os.read(self._wakeup, 1 << 16)
        with contextlib.suppress(ChildProcessError):
            # Only peek at first: if we die before the receipt is written, the zombie still knows.
            while info := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if record := self._own.pop(info.si_pid, None):
                    exited = info.si_code == os.CLD_EXITED
                    record.note_exit(info.si_status if exited else -info.si_status)
                if not self._revival.reap(info.si_pid):
                    os.waitpid(info.si_pid, 0)

    def _serve(self, peer: Peer, request: dict[str, Any]) -> None:
        number = request.get("id")

        def reply(result: Any) -> None:
            peer.send({"id": number, "result": result})

        try:
            if request.get("op") == "hello":
                reply(self._hello(peer, request))
            elif request.get("op") == "environment":
                reply(self._environment)
            elif peer.epoch != self._epoch:
                raise _Refusal("fenced", f"only the owner of epoch {self._epoch} is obeyed")
            else:
                self._obey(request, reply)
        except _Refusal as refusal:
            peer.send({"id": number, "error": refusal.args[0], "message": refusal.args[1]})
        except OSError as error:
            peer.send({"id": number, "error": "failed", "message": error.strerror})
        except (KeyError, TypeError) as error:
            peer.send({"id": number, "error": "bad_request", "message": repr(error)})

    def _hello(self, peer: Peer, request: dict[str, Any]) -> dict[str, Any]:
        epoch = request["epoch"]
        if epoch < self._epoch:
            raise _Refusal("fenced", f"epoch {epoch} was succeeded by epoch {self._epoch}")
        if "environment" in request:  # For the owners that are brought back, and their children.
            self._environment = request["environment"]
            surroundings.hand_down(surroundings.own()._replace(variables=request["environment"]))
        if request.get("runtime", "") not in ("", copies.current()):
            own = set(self._own.values())
            handed = {name: it.export(it in own) for name, it in self._generations.items()}
            _execute_upgrade(
                request["upgrade"], request["revive"], self._role, handed, self._keeper
            )
        if request["protocol"] != PROTOCOL:
            raise _Refusal("unsupported_protocol", f"this guardian speaks protocol {PROTOCOL}")
        if epoch != layout.read_epoch():
            files.write_json(layout.EPOCH, epoch)
        self._epoch = peer.epoch = epoch
        self._owner = peer
        self._revival.note_owner(request["revive"])
        return {
            "protocol": PROTOCOL,
            "pid": os.getpid(),
            "runtime": copies.current(),
            "options": list(OPTIONS),
        }

    def _obey(self, request: dict[str, Any], reply: Reply) -> None:
        match request["op"]:
            case "spawn" | "find" as op:
                if record := self._recall(request["generation"]):
                    record.tell_start(reply)
                elif op == "spawn":
                    self._spawn(request, reply)
                else:
                    reply(None)
            case "attach":
                reply(self._attach(request).exited)
            case "wait":
                self._generations[request["generation"]].tell_exit(reply)
            case "signal":
                generation, number = request["generation"], request["number"]
                folder = layout.child_folder(generation)
                self._signalled.ask(generation, folder, number, request["targets"], reply)
            case "release":
                reply({"lost_bytes": self._release(request["generation"])})
            case "exit":
                self._exit()
            case op:
                raise _Refusal("unknown_op", f"there is no operation {op!r}")

    def _recall(self, generation: str) -> Generation | None:
        """The generation, if this guardian or an earlier one has spawned it."""
        if generation not in self._generations:
            receipt = files.read_json(f"{layout.child_folder(generation)}/{layout.STARTED}")
            if receipt is None:
                return None
            self._adopt(generation, receipt["output"], receipt["child"]).started = receipt
        return self._generations[generation]

    def _attach(self, request: dict[str, Any]) -> Generation:
        # The log knows the child even if its receipt has been deleted.
        generation = request["generation"]
        return self._recall(generation) or self._adopt(
            generation, request["output"], request["child"]
        )

    def _adopt(self, generation: str, output: str | None, child: list[Any]) -> Generation:
        record = Generation(self._loop, generation, output)
        try:
            record.adopt(Identity(*child), self._realm)
        except OSError:
            record.close()
            raise
        self._generations[generation] = record
        return record

    def _restore(self, generation: str, fields: dict[str, Any]) -> None:
        record = self._generations[generation] = Generation(
            self._loop, generation, fields["output"]
        )
        record.restore(fields)
        if fields["own"]:
            self._own[fields["child"][1]] = record

    def _spawn(self, request: dict[str, Any], reply: Reply) -> None:
        record = None
        try:
            record = Generation(self._loop, request["generation"], request["output"])
            receipt, outcome = spawn.fork(request, self._realm, self._epoch)
        except OSError as error:
            if record:
                record.close()
            reply({"failed": f"it can't be spawned: {error.strerror}", "untried": True})
            return
        self._generations[request["generation"]] = self._own[receipt["child"].pid] = record
        record.note_fork(receipt, outcome)
        record.tell_start(reply)

    def _release(self, generation: str) -> int:
        self._signalled.forget(generation)
        lost = 0
        if record := self._recall(generation):
            del self._generations[generation]
            if record.child and self._own.get(record.child.pid) is record:
                del self._own[record.child.pid]
            lost = record.close()
        folder = layout.child_folder(generation)
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(folder):
                os.unlink(f"{folder}/{name}")
            os.rmdir(folder)
        return lost

    def _abandon(self) -> NoReturn:
        """With the data folder deleted, no owner could ever stop the children."""
        deadline = time.monotonic() + _ABANDONED_STOP_TIMEOUT
        descent, sent = Descent(signal.SIGTERM), list[Sent]()
        while (members := self._everyone()) and (left := deadline - time.monotonic()) > 0:
            sent += deliver(descent.due(members, sent, left), signal.SIGTERM)
            self._loop.turn(_TICK_WITHOUT_OWNER)
        self._exit()

    def _everyone(self) -> list[identity.Stat]:
        census = tree.Census(spare=[os.getpid(), presence.holder(".", "owner")])
        found = census.descendants(os.getpid())
        for record in self._generations.values():
            if record.child and record.child.realm == self._realm:
                found += census.tree(record.child)
        return list({stat.pid: stat for stat in found}.values())

    def _exit(self) -> NoReturn:
        """Whatever is left has no owner any more, and would be leaked."""
        pace = pacing.pauses(0.005, 0.25)  # One that outlives SIGKILL may do so for hours.
        while (left := self._everyone()) and len(tree.send(left, signal.SIGKILL)) < len(left):
            time.sleep(next(pace))
        for generation in list(self._generations):
            with contextlib.suppress(OSError):
                self._release(generation)
        self._keeper.close()
        self._door.close()
        os._exit(0)


def main() -> NoReturn:
    given = daemons.settle_in() or {}
    if (role := given.get("role") or presence.take(".", "guardian")) is None:
        sys.exit(0)
    os.set_inheritable(role, False)
    copies.hold_current()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        guardian = Guardian(role, given)
    except OSError as error:
        daemons.complain("guardian", f"can't start: {error}")
        sys.exit(1)
    guardian.run()


class Revival:
    """Brings the owner back."""

    def __init__(self, argv: list[str]) -> None:
        self.argv = argv
        """Starts an owner, given the data folder as one more argument."""
        self.refused = False
        """The last candidate found the supervisor down."""
        self._candidate: subprocess.Popen[bytes] | None = None
        self._delays = pacing.pauses(_FIRST_DELAY, _LONGEST_DELAY)
        self._not_before = 0.0
        self._vacant_since: float | None = None

    def note_owner(self, argv: list[str]) -> None:
        self.argv, self.refused, self._not_before = argv, False, 0.0
        self._delays = pacing.pauses(_FIRST_DELAY, _LONGEST_DELAY)
        self._vacant_since = None

    def attempt(self) -> None:
        self._vacant_since = self._vacant_since or time.monotonic()
        if time.monotonic() < self._vacant_since + _COURTESY and presence.holder(".", "candidate"):
            return
        if self._candidate is None and self.argv and time.monotonic() >= self._not_before:
            try:
                self._candidate = daemons.launch([*self.argv, os.getcwd()], ".")
            except OSError as error:
                daemons.complain("guardian", f"can't start an owner: {error}")
                self._hold_off()

    def reap(self, pid: int) -> bool:
        """Reaps `pid` if it is our candidate."""
        if self._candidate is None or self._candidate.pid != pid:
            return False
        status, self._candidate = self._candidate.wait(), None
        self.refused = status == daemons.ALREADY_DOWN
        if status > 0:  # It gave up by itself, and its successor may well do the same.
            self._hold_off()
        return True

    def _hold_off(self) -> None:
        self._not_before = time.monotonic() + next(self._delays)


def _execute_upgrade(
    argv: list[str], revive: list[str], role: int, handed: dict[str, Any], keeper: Keeper
) -> None:
    """Executes a newer guardian in this process, which so stays the parent of its children.

    Every later version must read what is handed over: add to it, and never rename a key.
    It returns only if the program can't be executed, and the old code then carries on.
    """
    # A pipe's bytes last only while it is open, so these are closed once it has been reopened.
    spare = [pipe for record in handed.values() for pipe in record["pipes"]]
    watched = [record[key] for record in handed.values() for key in ("outcome", "pidfd")]
    sockets = {keeper.address: keeper.listener.fileno()} if keeper.listener else {}
    kept = [role, *spare, *sockets.values(), *(it for it in watched if it is not None)]
    given = {"revive": revive, "role": role, "wards": handed, "spare": spare, "sockets": sockets}
    stdin = os.dup(0)
    try:
        # Python would find its script missing only after there is no way back.
        os.stat(next((it for it in argv[1:] if not it.startswith("-")), argv[0]))
        with daemons.in_memory(given) as file:
            os.dup2(file, 0)
        for descriptor in kept:
            os.set_inheritable(descriptor, True)
        os.execv(argv[0], argv)
    except OSError as error:
        daemons.complain("guardian", f"can't upgrade itself: {error}")
    finally:
        os.dup2(stdin, 0)
        os.close(stdin)
        for descriptor in kept:
            os.set_inheritable(descriptor, False)
