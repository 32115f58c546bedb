"""The process machine's handlers. They report what the world did, and decide nothing.

A generation's log session is opened in the commit that reports its start, and retired in the one
that reports its end.
"""

import itertools
import math
import random
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from durafold import Attempt, Engine, Handler, Reaction, Retry, Send
from durafold.os.processes import oom, ports
from durafold.supervisor.containment.groups import Groups
from durafold.supervisor.guardian.link import GuardianLink
from durafold.supervisor.output.wiring import Outputs
from durafold.supervisor.owner.model import Owner
from durafold.supervisor.process import probes
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.children import (
    Children,
    Slot,
    Spawned,
    had_pipes,
    identity_of,
    tell,
)
from durafold.supervisor.process.hooks import Beside, Errands
from durafold.supervisor.process.launch import Launcher, Place, Unlaunchable
from durafold.supervisor.process.model import process
from durafold.supervisor.process.places import place_of
from durafold.supervisor.process.reactions import reactions
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.state import ANY_PORT
from durafold.supervisor.release import model as releases
from durafold.supervisor.restart import reactions as restarts
from durafold.supervisor.schedule import reactions as schedules
from durafold.supervisor.watch import handlers as watching

_RETRY = Retry(max_delay=2.0)


def wire(
    link: GuardianLink,
    launcher: Launcher,
    groups: Groups,
    outputs: Outputs,
    probe_errors: dict[str, str | None],
    answered: Callable[[Engine, str], Awaitable[None]],
) -> list[Handler | Reaction]:
    """`probe_errors` gets the latest result of each key's probe: a live fact, not for the log.

    `answered` waits for the requests of a key that is being stopped.
    """
    children = Children(link, launcher, groups)
    errands = Errands(link, children, launcher)
    offers: dict[str, int] = {}

    def report_spawn(key: str, note: Spawned) -> list[Send]:
        if isinstance(note, v.NoteNotStarted):
            return [Send(process, key, note)]
        return [Send(process, key, note), *outputs.opening(key, note.generation, note.at)]

    async def choose_port(
        effect: v.ChoosePort, attempt: Attempt, engine: Engine
    ) -> v.NotePort | v.NoteNotStarted:
        # No await in here: an offer stands in for the port until the log has it.
        states = engine.states(process)
        for key in [key for key in offers if not family.needs_port(states.get(key, v.Process()))]:
            del offers[key]
        held, preferred = family.claimed_ports(states, attempt.key)
        held |= {port: key for key, port in offers.items() if key != attempt.key}
        port = _free_port(effect.ports, effect.previous, held, preferred)
        if port is None:
            why = f"ports {effect.ports.low}-{effect.ports.high} are taken"
            return v.NoteNotStarted(effect.generation.number, why, "no_free_port")
        offers[attempt.key] = port
        return v.NotePort(effect.generation.number, port)

    async def spawn(effect: v.Spawn, attempt: Attempt, engine: Engine) -> list[Send]:
        place = _place(engine, attempt.key, effect.port)
        slot = Slot.of(effect.generation, attempt)._replace(place=place)
        return report_spawn(attempt.key, await children.spawn(slot, effect))

    async def take_over(effect: v.TakeOver, attempt: Attempt) -> list[Send]:
        slot = Slot.of(effect.generation, attempt)
        return report_spawn(attempt.key, await children.take_over(slot, effect.foreigner))

    async def find(effect: v.FindChild, attempt: Attempt) -> list[Send]:
        return report_spawn(attempt.key, await children.find(Slot.of(effect.generation, attempt)))

    async def watch(effect: v.Watch, attempt: Attempt, engine: Engine) -> list[Send]:
        slot = Slot.of(effect.generation, attempt)
        key, number = slot.name, slot.generation

        async def tell_kills(kills: oom.Kills) -> None:
            if kills.total:
                await tell(engine, attempt, v.NoteOomKills(number, *kills))

        await link.connection()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(children.watch_kills, slot, tell_kills)
            news = await children.watch(slot, identity_of(effect.child), effect.watcher)
            nursery.cancel_scope.cancel()
        if isinstance(news, v.NoteSeen):
            return [Send(process, key, news), *outputs.opening(key, number)]
        if kills := children.kills_at_exit(slot, news):
            await tell_kills(kills)
        gap = outputs.note_unattended(key, number) if news.unattended and had_pipes(slot) else []
        return [Send(process, key, news), *gap]

    async def check(
        effect: v.Check, attempt: Attempt, engine: Engine
    ) -> v.NoteReady | v.NoteUnhealthy:
        await link.connection()
        probe, number = effect.probe, effect.generation.number

        async def passes() -> bool | None:
            """None if the check could not be made."""
            try:
                if probe.kind == "command":
                    beside = _beside(effect, attempt, engine)
                    error = await errands.probe(beside, effect.purpose, probe.target, probe.timeout)
                else:
                    kind = _kind_of_check(effect, attempt.key, engine)
                    error = await probes.check(
                        kind, probe.target, effect.spec, effect.port, probe.timeout
                    )
            except Unlaunchable as problem:
                probe_errors[attempt.key] = str(problem)
                return None
            probe_errors[attempt.key] = error
            return error is None

        probe_errors.pop(attempt.key, None)
        if effect.purpose == "live":
            failures = 0
            while failures < probe.failures:
                await trio.sleep(probe.interval)
                if (passed := await passes()) is not None:
                    failures = 0 if passed else failures + 1
        else:
            with trio.move_on_after(math.inf if probe.patience is None else probe.patience):
                while not await passes():
                    await trio.sleep(probe.interval)
                return v.NoteReady(number)
        detail = probe_errors.get(attempt.key) or "no check came to an end"
        return v.NoteUnhealthy(
            number, "not_live" if effect.purpose == "live" else "not_ready", detail
        )

    async def await_requests(
        effect: v.AwaitRequests, attempt: Attempt, engine: Engine
    ) -> v.NoteDependentsGone:
        await answered(engine, attempt.key)
        return v.NoteDependentsGone(effect.generation.number)

    async def run_hook(effect: v.RunHook, attempt: Attempt, engine: Engine) -> v.NoteHookEnded:
        hook, beside = effect.hook, _beside(effect, attempt, engine)
        failure = await errands.hook(beside, hook.name, hook.command, hook.timeout)
        return v.NoteHookEnded(effect.generation.number, hook.name, failure)

    async def clear(effect: v.Clear, attempt: Attempt) -> list[Send]:
        slot = Slot.of(effect.generation, attempt)
        key, number = slot.name, slot.generation
        child = identity_of(effect.child) if effect.child else None
        await errands.dismiss(slot)
        lost_bytes = await children.clear(slot, child, effect.kill)
        cleared = v.NoteCleared(number, lost_bytes)
        return [Send(process, key, cleared), *outputs.retiring(key, number, lost_bytes)]

    def is_present(logged: Owner) -> bool:
        """Not by the pid: in a container that is started again, it may be the last owner's."""
        return logged.epoch == link.epoch

    starting = (choose_port, spawn, take_over, find)
    running = (watch, check, children.watch_memory, children.pass_signal)
    signalling = (children.send_signal, children.signal_top, children.signal_orphans)
    stopping = (await_requests, run_hook, *signalling, clear)
    # No limit on concurrency: a process that hangs must not hold up another.
    return [
        *(Handler(run, retry=_RETRY, concurrency=None) for run in (*starting, *running, *stopping)),
        watching.HANDLER,
        *reactions(is_present),
        *schedules.reactions(is_present),
        *restarts.reactions(is_present),
    ]


def _kind_of_check(effect: v.Check, key: str, engine: Engine) -> probes.Kind:
    """The kernel accepts connections for a server that has bound its port and has yet to load.

    So the proxied process, which is known to speak HTTP, has to answer. An error page keeps a
    release from going live, but does not keep down one that is live, whose other pages may work.
    """
    if effect.probe.kind == "http":
        return "http"
    if effect.purpose == "live" or engine.state(process, key).policy.role != "proxied":
        return "tcp"
    is_live = engine.state(releases.release, releases.KEY).active == family.release_of(key)
    return "answer" if is_live else "sound_answer"


def _free_port(
    among: v.Ports, previous: int | None, held: dict[int, str], preferred: set[int]
) -> int | None:
    """A port that another process would like to get back is the last resort."""
    allowed = range(among.low, among.high + 1)
    # Other supervisors on this machine choose too, and their programs may have yet to bind.
    first = random.randrange(len(allowed)) if among == ANY_PORT else 0
    fresh = (
        port for port in itertools.chain(allowed[first:], allowed[:first]) if port not in preferred
    )
    for port in itertools.chain([previous or 0], fresh, sorted(preferred)):
        if port in allowed and port not in held and ports.is_free(port):
            return port
    return None


def _beside(effect: v.Check | v.RunHook, attempt: Attempt, engine: Engine) -> Beside:
    place = _place(engine, attempt.key, effect.port)
    slot = Slot.of(effect.generation, attempt)._replace(place=place)
    return Beside(slot, identity_of(effect.child), effect.spec)


def _place(engine: Engine, key: str, port: int | None) -> Place:
    deployed = engine.state(releases.release, releases.KEY)
    return place_of(partial(engine.state, process), deployed, key, port)
