"""The engine's cost for each item, at the usual size and at ten times that."""

import time

import trio

from durafold import Attempt, Command, Effect, Event, Handler, Machine, State, Timer, open_engine
from tests.benchmarks import ours
from tests.benchmarks.ours import Add, Begin, Finish, Step, chain, counter
from tests.benchmarks.rows import Comparison, Row

SAME = 1.5
"""The most that counts as the same cost. One that grows with the size shows as about 10."""


class Alarm(State):
    at: float | None = None


class Set(Command):
    at: float | None


class WasSet(Event):
    at: float | None


def decide(state, command: Set, ctx):
    return [WasSet(command.at)]


def evolve(state, event: WasSet):
    return Alarm(event.at)


def ringing(state) -> list[Timer]:
    return [] if state.at is None else [Timer(state.at, Set(None))]


alarm = Machine("alarm", Alarm, decide, evolve, ringing)


def tenfold(work, usual, cost, unit="µs", rounds=3):
    return Comparison(
        f"at {usual:,}",
        lambda: cost(usual),
        [Row(f"{work} {10 * usual:,}", lambda: cost(10 * usual), at_most=SAME)],
        unit,
        most_rounds=rounds,
    )


async def _send_to_each(engine, machine, count, command):
    async def sender(first):
        for number in range(first, count, 250):
            await engine.send(machine, f"c{number}", command)

    async with trio.open_nursery() as nursery:
        for first in range(250):
            nursery.start_soon(sender, first)


def _command_cost(folder, count=3000):
    async def main():
        async with open_engine(folder, [counter]) as engine:
            began = time.perf_counter()
            for _ in range(count):
                await engine.send(counter, "c0", Add(0))
            return (time.perf_counter() - began) / count * 1e6

    return trio.run(main)


def _command_costs(work, folder, empty):
    row = Row(work, lambda: _command_cost(folder), at_most=SAME)
    return Comparison("in a new log", lambda: _command_cost(empty()), [row], "µs")


def events(fresh):
    folders, appending = {}, {}
    for count in (1_000_000, 10_000_000):
        began = time.perf_counter()
        ours.fill_widely(folders.setdefault(count, fresh()), count, instances=10_000)
        appending[count] = (time.perf_counter() - began) / count * 1e6

    def replay(count):
        return 1e6 / ours.replay(folders[count], count)

    def reopen(count):
        return 1000 * count / ours.reopen(folders[count], count)

    yield tenfold("append, each event of", 1_000_000, appending.get, rounds=1)
    yield tenfold("replay, each event of", 1_000_000, replay, rounds=1)
    yield tenfold("reopen, all events of", 1_000_000, reopen, "ms")
    yield _command_costs("a command after 10,000,000 events", folders[10_000_000], fresh)


def instances(fresh):
    folders = {}

    def create(count):
        began = time.perf_counter()
        folders[count] = fresh()
        ours.fill_widely(folders[count], count, instances=count)
        return (time.perf_counter() - began) / count * 1e6

    yield tenfold("create, each instance of", 10_000, create)
    yield _command_costs("a command among 100,000 instances", folders[100_000], fresh)


async def _until_none_is_pending(engine, count):
    """Each instance has two events: one that makes its effect pending, and one that ends that."""
    async for record in engine.subscribe(after=2 * count - 1):
        assert record.seq == 2 * count and not engine.pending_effects()
        return


def timers(fresh):
    async def cost(count):
        """The CPU time to set them all, reopen the log, and see them all fire at one instant."""
        folder, at, began = fresh(), time.time() + 1 + count / 4000, time.process_time()
        async with open_engine(folder, [alarm]) as engine:
            await _send_to_each(engine, alarm, count, Set(at))
        async with open_engine(folder, [alarm]) as engine:
            assert len(engine.pending_effects()) == count
            await _until_none_is_pending(engine, count)
        return (time.process_time() - began) / count * 1e6

    yield tenfold("set and fire, each timer of", 10_000, lambda count: trio.run(cost, count))


def pending(fresh):
    async def cost(count):
        """To make them all pending at once, and then to let them all finish."""
        go = trio.Event()

        async def step(effect: Step, attempt: Attempt):
            await go.wait()
            return Finish(effect.step)

        async with open_engine(fresh(), [chain], handlers=[step]) as engine:
            began = time.perf_counter()
            await _send_to_each(engine, chain, count, Begin(1))
            go.set()
            await _until_none_is_pending(engine, count)
            return (time.perf_counter() - began) / count * 1e6

    yield tenfold("run, each pending effect of", 1000, lambda count: trio.run(cost, count))


class Mailing(State):
    sent: int = 0
    count: int = 0
    ahead: frozenset[int] = frozenset()


class Mail(Effect):
    n: int


class NoteMail(Command):
    n: int
    count: int = 0


class MailNoted(Event):
    n: int
    count: int


async def result_cost(location, count, window=None, concurrency=256, results=400):
    """The microseconds of CPU for each of an instance's first results: the engine's, and those in
    the machine's own `pending`, which lists up to `window` of the `count` effects."""
    own, listed, marks, done = [0.0], [None], [], trio.Event()

    def note(state, command: NoteMail, ctx):
        return [MailNoted(command.n, command.count)]

    def noted(state, event: MailNoted):
        if event.count:
            return Mailing(0, event.count)
        sent, ahead = state.sent, state.ahead | {event.n}
        while sent in ahead:
            sent += 1
        return Mailing(sent, state.count, frozenset(it for it in ahead if it > sent))

    def unsent(state) -> list[Mail]:
        began, end = time.thread_time(), min(state.count, state.sent + (window or state.count))
        # This frees the last list too, which would otherwise count as the engine's time.
        listed[0] = [Mail(n) for n in range(state.sent, end) if n not in state.ahead]
        own[0] += time.thread_time() - began
        return listed[0]

    async def mail(effect: Mail, attempt):
        if effect.n in (first, last):
            marks.append((time.process_time(), own[0]))
        if effect.n == last:
            done.set()
        return NoteMail(effect.n)

    first = min(2 * concurrency, count - results)
    last, machine = first + results - 1, Machine("mailing", Mailing, note, noted, unsent)
    handler = Handler(mail, concurrency=concurrency)
    async with open_engine(location, [machine], handlers=[handler], close_timeout=0) as engine:
        await engine.send(machine, "k", NoteMail(0, count))
        await done.wait()
    whole, machines = ((end - start) / results * 1e6 for start, end in zip(*marks, strict=True))
    return whole - machines, machines


def fan_out(fresh):
    def cost(window):
        return lambda count: trio.run(result_cost, fresh(), count, window, 1, 200)[0]

    yield tenfold("a result, all listed, among", 400, cost(None))
    yield tenfold("a result, 256 listed, among", 4000, cost(256))
