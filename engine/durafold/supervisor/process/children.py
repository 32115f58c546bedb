"""Real child processes, as the owner reaches them: through the guardian, and through /proc."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn

import trio

from durafold import Attempt, AttemptFailed, Engine, Refused
from durafold.os import files, syscalls
from durafold.os.pacing import pauses
from durafold.os.processes import identity, oom, ports, tree, usage
from durafold.os.processes.descent import Descent, Member
from durafold.os.processes.identity import Identity, Stat
from durafold.os.processes.signalled import Sent, Target
from durafold.supervisor import layout, presence
from durafold.supervisor.containment.groups import Groups
from durafold.supervisor.guardian.link import GuardianLink, LinkLost
from durafold.supervisor.process import specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.launch import Launcher, Place, Unlaunchable
from durafold.supervisor.process.model import process

_FIRST_POLL = 0.005
_SLOWEST_POLL = 0.1
_SLOWEST_DESCENT_POLL = 0.5
_MEMORY_POLL = 1.0
_SHELL_CODE_FOR_SIGKILL = 128 + signal.SIGKILL


class Slot(NamedTuple):
    """One generation of one process."""

    name: str
    generation: int
    id: str
    place: Place = Place()

    @classmethod
    def of(cls, generation: v.Generation, attempt: Attempt) -> "Slot":
        return cls(attempt.key, generation.number, generation.id)


Spawned = v.NoteStarted | v.NoteNotStarted


class Children:
    """Each method may be repeated, or cancelled, at any point. Some are whole handlers."""

    def __init__(self, link: GuardianLink, launcher: Launcher, groups: Groups) -> None:
        self.groups = groups
        self._link = link
        self._launcher = launcher
        self._realm = identity.realm()
        self._fifos: dict[str, list[int]] = {}
        self._members: dict[str, list[Stat]] = {}
        self._descents: dict[str, Descent] = {}
        self._alarm = oom.Alarm()
        self._counting = trio.Lock()
        self._censuses = 0
        self._census: tree.Census | None = None

    async def spawn(self, slot: Slot, effect: v.Spawn) -> Spawned:
        await self._link.connection()
        # A user's start is refused instead, since the user waits for an answer.
        if effect.automatic:
            await self.groups.wait_until_closed(slot.name)
        try:
            spec = specs.load(effect.spec)
            if spec is None:
                return await self._fail(slot, "its launch spec is gone: run `durafold up`")
            orders = self._launcher.orders(spec, slot.place)
            files.make_folders(layout.child_folder(slot.id))
            for fifo in _fifos(slot):
                with contextlib.suppress(FileExistsError):
                    os.mkfifo(fifo, 0o600)
            self._hold_fifos(slot)
            group = await self.groups.prepare(slot.name, slot.id, spec)
            await _require_no_listener(slot.place.port)
        except Refused as refusal:
            return await self._fail(slot, str(refusal), refusal.code)
        except OSError as error:
            return await self._fail(slot, f"it can't be spawned: {error.strerror}")
        except Unlaunchable as problem:
            return await self._fail(slot, str(problem))
        receipt = await self._link.call("spawn", **_address(slot), **orders, cgroup=group)
        return _outcome(slot, receipt)

    async def take_over(self, slot: Slot, foreigner: v.Foreigner) -> Spawned:
        """Leaves what a spawn would have left, with links to its files in place of the FIFOs."""
        child = identity_of(foreigner.child)
        by = {"epoch": self._link.epoch, "guardian": (await self._link.connection()).pid}
        files.make_folders(layout.child_folder(slot.id))
        for link, file in zip(_fifos(slot), (foreigner.stdout, foreigner.stderr), strict=True):
            if file is not None:
                with contextlib.suppress(FileExistsError):
                    os.symlink(file, link)
        at = time.time() - identity.age(child.start_ticks)
        receipt = {"child": child, "at": at, **by, "output": _address(slot)["output"]}
        files.write_json(f"{layout.child_folder(slot.id)}/{layout.STARTED}", receipt)
        await self._link.call("attach", **_address(slot), child=child)
        return _outcome(slot, receipt)

    async def _fail(self, slot: Slot, error: str, code: str | None = None) -> Spawned:
        """A failure, unless an earlier attempt succeeded."""
        found = await self.find(slot)
        untried = found == v.NoteNotStarted(slot.generation, None)
        return v.NoteNotStarted(slot.generation, error, code) if untried else found

    async def find(self, slot: Slot) -> Spawned:
        return _outcome(slot, await self._link.call("find", generation=slot.id))

    async def watch(
        self, slot: Slot, child: Identity, last: v.Watcher
    ) -> v.NoteSeen | v.NoteExited:
        """Returns when the child exits, or when others than `last` find it running."""
        with contextlib.suppress(OSError):
            self._hold_fifos(slot)
        receipt = None
        while receipt is None:
            guardian = await self._link.connection()
            with contextlib.suppress(LinkLost):
                receipt = await guardian.call("attach", **_address(slot), child=child)
                if receipt is None:
                    if (now := v.Watcher(self._link.epoch, guardian.pid)) != last:
                        return v.NoteSeen(slot.generation, now)
                    receipt = await guardian.call("wait", generation=slot.id)
        leftovers = len(await self._tree(slot, child))
        other_realm = child.realm != self._realm
        # No guardian saw it end, and this owner never saw it run: nobody may have held its pipes.
        unattended = receipt["at"] is None and last.epoch != self._link.epoch
        ending = receipt["code"], receipt["signal"], receipt["at"]
        return v.NoteExited(slot.generation, *ending, leftovers, other_realm, unattended)

    async def watch_kills(
        self, slot: Slot, on_kills: Callable[[oom.Kills], Awaitable[None]]
    ) -> NoReturn:
        """Tells each time that the kernel has killed more of the generation for lack of memory."""
        if (kills := self._kills(slot)) is None:
            await self._alarm.keep_watch()
        told = 0
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._alarm.keep_watch)
            while True:
                if kills and kills.total > told:
                    await on_kills(kills)
                    told = kills.total
                else:
                    await self._alarm.wait()
                kills = self._kills(slot)
        raise AssertionError("unreachable")

    def kills_at_exit(self, slot: Slot, exit: v.NoteExited) -> oom.Kills | None:
        """Without a group that counts them, only the child's own death can be told, by its time."""
        if (kills := self._kills(slot)) is not None:
            return kills
        killed = exit.signal == "SIGKILL" or exit.code == _SHELL_CODE_FOR_SIGKILL
        return self._alarm.suspect(exit.at) if killed and exit.at is not None else None

    def _kills(self, slot: Slot) -> oom.Kills | None:
        path = self.groups.path(slot.name, slot.id)
        return oom.in_group(path) if path else None

    async def watch_memory(self, effect: v.WatchMemory, attempt: Attempt) -> v.NoteUnhealthy:
        slot, child = Slot.of(effect.generation, attempt), identity_of(effect.child)
        while True:
            # On the same beat as the others, so that one census serves all.
            await trio.sleep(_MEMORY_POLL - time.monotonic() % _MEMORY_POLL)
            pids = [member.pid for member in await self._tree(slot, child)]
            if (used := usage.resident(pids)) > effect.limit and len(pids) > 1:
                used = await trio.to_thread.run_sync(usage.proportional, pids)
            if used > effect.limit:
                detail = f"{used / (1 << 20):.0f} MiB in use"
                return v.NoteUnhealthy(slot.generation, "memory", detail)

    async def pass_signal(self, effect: v.PassSignal, attempt: Attempt) -> v.NoteSignalPassed:
        await self._link.connection()
        child, ours = effect.child, effect.child.realm == self._realm
        if ours and (pidfd := identity.open_pidfd(child.pid, child.start_ticks)) is not None:
            try:
                with contextlib.suppress(ProcessLookupError):
                    syscalls.pidfd_send_signal(pidfd, signal.Signals[effect.signal])
            finally:
                os.close(pidfd)
        return v.NoteSignalPassed(effect.generation.number, effect.number)

    async def send_signal(self, effect: v.SendSignal, attempt: Attempt) -> v.NoteSignalled:
        slot, child = Slot.of(effect.generation, attempt), identity_of(effect.child)
        await self._link.connection()  # Or the exit that follows might go unseen.
        members = await self._tree(slot, child)
        number = signal.Signals[effect.signal]
        refused = tree.send(members, number)
        if number == signal.SIGKILL:
            self.groups.kill(slot.name, slot.id)
            _insist(sorted({*refused} - self._in_group(slot)))
        return v.NoteSignalled(slot.generation, effect.signal, len(members) - len(refused))

    async def signal_top(self, effect: v.SignalTop, attempt: Attempt) -> v.NoteSignalled:
        slot, child = Slot.of(effect.generation, attempt), identity_of(effect.child)
        await self._link.connection()
        members = await self._tree(slot, child)  # First, so that one census serves a whole `down`.
        if not (sent := await self._send_once(slot, effect.signal, [])):
            descent = self._descent(slot, effect.signal)
            due = descent.due(members, [], math.inf)
            if len(descent.survey) > len(due):
                with contextlib.suppress(OSError):  # The next owner can do without it.
                    files.write_json(_survey(slot), descent.survey)
            sent = await self._send_once(slot, effect.signal, due)
        return v.NoteSignalled(slot.generation, effect.signal, sum(not it.refused for it in sent))

    async def signal_orphans(
        self, effect: v.SignalOrphans, attempt: Attempt, engine: Engine
    ) -> None:
        """Tells the pids of each further step down the tree, until it is cancelled."""
        slot, child = Slot.of(effect.generation, attempt), identity_of(effect.child)
        descent = self._descent(slot, effect.signal)
        end = math.inf if effect.deadline is None else effect.deadline
        # Each look reads all of /proc. A lone process has mostly gone before it needs one.
        if len(descent.survey) == 1:
            await trio.sleep(_pause(math.inf, end))
        sent, stirred = await self._send_once(slot, effect.signal, []), time.monotonic()
        while True:
            members = await self._tree(slot, child)
            if due := descent.due(members, sent, end - time.time()):
                before, sent = len(sent), await self._send_once(slot, effect.signal, due)
                if pids := tuple(it.pid for it in sent[before:] if not it.refused):
                    await tell(engine, attempt, v.NoteDescendantsSignalled(slot.generation, pids))
                stirred = time.monotonic()
            all_had_it = {it.pid for it in members} <= {it.pid for it in sent}
            await trio.sleep(_pause(math.inf if all_had_it else time.monotonic() - stirred, end))

    def _descent(self, slot: Slot, name: str) -> Descent:
        if slot.id not in self._descents:
            survey = [Member(*it) for it in files.read_json(_survey(slot)) or ()]
            self._descents[slot.id] = Descent(signal.Signals[name], survey)
        return self._descents[slot.id]

    async def _send_once(self, slot: Slot, name: str, targets: list[Target]) -> list[Sent]:
        number = int(signal.Signals[name])
        sent = await self._link.call("signal", generation=slot.id, number=number, targets=targets)
        return [Sent(*it) for it in sent]

    async def clear(self, slot: Slot, child: Identity | None, kill: bool) -> int:
        """Returns, once the whole tree is gone, how many bytes of its output could not be kept."""
        await self._link.connection()
        if child and not kill:
            await self.await_empty(slot, child, kill=False)
        await self.groups.close(slot.name, slot.id)
        if child:
            await self.await_empty(slot, child, kill=True)
        released = await self._link.call("release", generation=slot.id)
        self._descents.pop(slot.id, None)
        for descriptor in self._fifos.pop(slot.id, ()):
            os.close(descriptor)
        return int(released["lost_bytes"])

    async def await_empty(self, slot: Slot, child: Identity, kill: bool) -> None:
        pace = pauses(_FIRST_POLL, _SLOWEST_POLL)
        while members := await self._tree(slot, child):
            if kill:
                # What outlives SIGKILL in a group is for the group's lease to see to.
                in_group = self._in_group(slot)
                if not (members := [it for it in members if it.pid not in in_group]):
                    break
                _insist(tree.send(members, signal.SIGKILL))
            await trio.sleep(next(pace))
        self._members.pop(slot.id, None)

    def _in_group(self, slot: Slot) -> set[int]:
        return {member.pid for member in self.groups.members(slot.name, slot.id)}

    def _hold_fifos(self, slot: Slot) -> None:
        """A pipe's bytes last only while someone has it open, and the guardian may die."""
        held = self._fifos.setdefault(slot.id, [])
        for fifo in _fifos(slot)[len(held) :]:
            held.append(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))

    async def _tree(self, slot: Slot, child: Identity) -> list[Stat]:
        if child.realm != self._realm:
            return []
        known = [*self._members.get(slot.id, ()), *self.groups.members(slot.name, slot.id)]
        self._members[slot.id] = (await self._fresh_census()).tree(child, known)
        return self._members[slot.id]

    async def _fresh_census(self) -> tree.Census:
        """One taken after this call began, and shared by all who were waiting by then."""
        before = self._censuses
        async with self._counting:
            if self._census is None or self._censuses == before:
                await trio.sleep(0.001)
                self._census = tree.Census(spare=[os.getpid(), presence.holder(".", "guardian")])
                self._censuses += 1
            return self._census


async def tell(engine: Engine, attempt: Attempt, report: v.ProcessCommand) -> None:
    """For news that does not end the effect."""
    await engine.send(process, attempt.key, report, cause=f"effect:{attempt.idempotency_key}")


def identity_of(child: v.Child) -> Identity:
    return Identity(child.realm, child.pid, child.start_ticks)


def had_pipes(slot: Slot) -> bool:
    """An adopted process writes to files instead, which lose nothing."""
    return not any(map(os.path.islink, _fifos(slot)))


async def _require_no_listener(port: int | None) -> None:
    """Or the other program would pass the probe, and get the traffic."""
    if port is None or ports.is_free(port):
        return
    if holder := await trio.to_thread.run_sync(ports.holder, port):
        raise Refused("port_in_use", f"port {port} is taken by {holder}")


def _pause(quiet_for: float, deadline: float) -> float:
    """Short while things are moving or the deadline is near, and longer in a drain of hours."""
    left = deadline - time.time()
    return max(min(quiet_for / 10, left / 4, _SLOWEST_DESCENT_POLL), 2 * _FIRST_POLL)


def _survey(slot: Slot) -> str:
    return f"{layout.child_folder(slot.id)}/survey.json"


def _fifos(slot: Slot) -> list[str]:
    return [f"{layout.child_folder(slot.id)}/{stream}" for stream in layout.STREAMS]


def _address(slot: Slot) -> dict[str, str]:
    return {"generation": slot.id, "output": layout.output_folder(slot.name, slot.generation)}


def _outcome(slot: Slot, receipt: dict[str, Any] | None) -> Spawned:
    if receipt is None or "failed" in receipt:
        return v.NoteNotStarted(slot.generation, receipt["failed"] if receipt else None)
    by = v.Watcher(receipt["epoch"], receipt["guardian"])
    return v.NoteStarted(slot.generation, v.Child(*receipt["child"]), receipt["at"], by)


def _insist(refused: list[int]) -> None:
    if refused and (why := tree.why_signals_fail()):
        raise AttemptFailed(tree.SIGNALS_BLOCKED.format(why))
    if refused:
        raise AttemptFailed(
            f"not permitted to kill pid {refused[0]}, which belongs to another user"
        )
