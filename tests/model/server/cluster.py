"""Real engines on a real server, behind bad links: `python -m tests.model.server.cluster`.

A seed fixes the mix of calls and mishaps. Threads and the server keep their own time, so the same
seed does not give the same interleaving twice.
"""

import argparse
import contextlib
import itertools
import logging
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from random import Random

import trio

from durafold import (
    AttemptFailed,
    Error,
    Handler,
    HistoryCompacted,
    LockTimeout,
    Retry,
    StorageError,
    WaitTimeout,
    open_engine,
)
from durafold.log.reading import open_store
from durafold.runtime.effects.acting import ACTING
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import CACHE_BYTES, Options
from tests.model.server import audit
from tests.model.server.accounts import CODES, SMALL, Finish, Move, Work
from tests.model.server.audit import Call, Run, Violation, require
from tests.model.server.network import MISHAPS, Link
from tests.support import postgres

CALLS = {
    "send": 10,
    "send_all": 6,
    "repeat": 4,
    "get": 3,
    "wait": 1,
    "watch": 1,
    "find": 1,
    "retry": 2,
    "erase": 1,
    "compact": 0.3,
    "reopen": 0.3,
    "discard": 0.1,  # The table, which is then filled again from the log.
}
_PATIENCE = 60
"""Seconds, for a hang."""


@dataclass
class Weather:
    engines: int
    senders: int
    keys: int
    calls: list[str]
    mishaps: list[str]
    rate: float
    jitter: float
    is_pooled: bool
    is_cramped: bool
    versions: int
    aim: bytes = b""
    """Only calls with these words have mishaps."""
    lease: float = 0.5
    length: int = 150
    """In calls, of all engines together."""

    @classmethod
    def of(cls, random):
        """Each history leaves some things out, so that the rest meet more often."""
        return cls(
            engines=random.choice([2, 3, 3]),
            senders=random.choice([1, 2, 4]),
            keys=random.choice([2, 3, 12]),
            calls=["send", *(it for it in list(CALLS)[1:] if random.random() < 0.7)],
            mishaps=[it for it in MISHAPS if random.random() < 0.6],
            rate=random.choice([0.005, 0.015, 0.04]),
            jitter=random.choice([0, 0.003, 0.015]),
            is_pooled=random.random() < 0.6,
            is_cramped=random.random() < 0.4,
            versions=random.choice([1, 1, 2, 3]),
        )


class Cluster:
    def __init__(self, place, weather, random):
        self.place, self.weather, self.random = place, weather, random
        self.calls, self.runs, self.feeds = [], [], []
        self.keys = [f"k{n}" for n in range(weather.keys)]
        self.is_calm = False
        self._marks = (f"m{n}" for n in itertools.count())
        self._ready, self._codes, self._last_feeds = {}, {}, {}

    async def play(self, links):
        async with trio.open_nursery() as nursery:
            for link in links:
                nursery.start_soon(self._host, link)
            while len(self._ready) < len(links):
                await trio.sleep(0.02)
                if len(self.calls) >= self.weather.length:
                    self.is_calm, self.weather.mishaps = True, []
            await self._settle(list(self._ready.values()))
            nursery.cancel_scope.cancel()

    async def _host(self, link):
        weather = self.weather
        url = self.place.at(link, lease=weather.lease, sslmode="disable", gssencmode="disable")
        while True:
            code = self.random.choice(CODES[: weather.versions])
            timeouts = {"lock_timeout": weather.lease, "close_timeout": 0.05, "rollback_after": 0.3}
            options = Options(url, code.machines, [self._handler(code)], **timeouts)
            options.cache_bytes = 0 if weather.is_cramped else CACHE_BYTES
            async with contextlib.AsyncExitStack() as stack:
                try:
                    engine = await stack.enter_async_context(open_with(options))
                except (StorageError, LockTimeout):
                    await trio.sleep(0.05)
                    continue
                self._codes[engine] = code
                async with trio.open_nursery() as life:
                    life.start_soon(engine.failed)
                    life.start_soon(
                        self._follow, engine, self.random.choice([None, *self.keys[:1]])
                    )
                    async with trio.open_nursery() as senders:
                        for _ in range(weather.senders):
                            senders.start_soon(self._keep_calling, engine, life.cancel_scope)
                    self._ready[link] = engine

    def _handler(self, code):
        async def work(effect: Work, attempt, engine):
            return await self._work(code, effect, attempt, engine)

        retry, concurrency = Retry(delay=0.02, max_delay=0.2), self.random.choice([1, 2, 256])
        return Handler(work, retry=retry, concurrency=concurrency)

    async def _follow(self, engine, key):
        after, machine = 0, key and self._codes[engine].of(key)
        while True:
            self.feeds.append((key, after, records := []))
            self._last_feeds[engine] = self.feeds[-1]
            try:
                async for record in engine.subscribe(after, machine=machine, key=key):
                    records.append(record)
            except HistoryCompacted as error:
                after = error.first_kept - 1

    async def _keep_calling(self, engine, life):
        kinds = self.weather.calls
        while not self.is_calm:
            [kind] = self.random.choices(kinds, [CALLS[it] for it in kinds])
            if kind == "reopen":
                life.cancel()
            else:
                with trio.move_on_after(0.005 if self.random.random() < 0.03 else _PATIENCE):
                    await self._call(engine, self._make_up(kind))
            await trio.sleep(self.random.choice([0, 0, 0.01, 0.05]))

    def _make_up(self, kind):
        random, mark = self.random, next(self._marks)
        earlier = [it for it in self.calls[-20:] if it.id]
        if kind == "repeat" and earlier:
            first = random.choice(earlier)
            return Call("send", mark, sends=first.sends, id=first.id)
        if kind not in ("send", "send_all", "repeat"):
            return Call(kind, mark, random.choice(self.keys), force=random.random() < 0.5)
        keys = random.choices(self.keys, k=1 if kind == "send" else random.choice([2, 2, 3]))
        sends = [(key, self._move(f"{mark}.{n}")) for n, key in enumerate(keys)]
        return Call("send", mark, sends=sends, id=mark if random.random() < 0.4 else None)

    def _move(self, mark):
        also = self.random.choice(
            ["", "", "hire", "hire", "hire", "fire", "alarm", "grow", "shrink"]
        )
        return Move(mark, self.random.choice([-1000, -2, -1, 0, 1, 1, 2]), also)

    async def _call(self, engine, call):
        self.calls.append(call)
        call.began = time.time()
        try:
            call.result = await self._perform(engine, call)
        except Error as error:
            call.error = error
        except trio.Cancelled:
            call.is_cancelled = True
            raise
        finally:
            call.ended = time.time()

    async def _perform(self, engine, call):
        code = self._codes[engine]
        machine, key, options = code.of(call.key), call.key, {"cause": call.mark}
        match call.kind, code.sends(call.sends):
            case "send", [it]:
                options["command_id"] = call.id
                return [await engine.send(it.machine, it.key, it.command, **options)]
            case "send", sends:
                return await engine.send_all(sends, command_id=call.id, **options)
            case "get", _:
                return await engine.get(machine, key)
            case "wait", _:
                return await engine.wait(machine, key, lambda state: True)
            case "watch", _:
                seen = []
                with contextlib.suppress(WaitTimeout):
                    await engine.wait(machine, key, lambda it: seen.append(it.last), timeout=0.2)
                return seen
            case "find", _:
                page = await engine.find(machine, where={"balance": SMALL}, limit=1000)
                return page.states.get(key)
            case "erase", _:
                return await engine.erase(machine, key, force=call.force, **options)
            case "retry", _:
                return await engine.retry(**options)
            case "compact", _:
                return await engine.compact(keep_bytes=2000 * call.force)
            case "discard", _:
                return await trio.to_thread.run_sync(_discard_the_table, self.place.url)

    async def _work(self, code, effect, attempt, engine):
        random, claim = self.random, ACTING.get().claim
        run = Run(next(self._marks), attempt.idempotency_key, attempt.uncertain, claim)
        run.rivals = [it.mark for it in self.runs if it.id == run.id and it.is_holding]
        self.runs.append(run)
        try:
            if not self.is_calm:
                await trio.sleep(random.choice([0, 0, 0.02, 0.1, 0.4]))
                if random.random() < 0.4:  # No rival writes this key, so only the fence guards it.
                    await engine.send(code.of(run.mark), run.mark, Move(run.mark, 1))
                if random.random() < 0.3:
                    raise AttemptFailed("bad luck", park=random.random() < 0.6)
        finally:
            run.is_over = True
        others = [(random.choice(self.keys), Move(f"{run.mark}+", 1))] * (random.random() < 0.3)
        return code.sends([(attempt.key, Finish(run.mark, effect.job)), *others])

    async def _settle(self, engines):
        """Without mishaps every effect is run, no row is left, and each engine has the states."""
        owed = (
            "SELECT e::text, s::text FROM {}.effects e LEFT JOIN {}.sessions s ON s.id = holder "
            "WHERE effect <> ''"
        )
        runs, deadline = list(self.runs), trio.current_time() + _PATIENCE / 3
        history = await trio.to_thread.run_sync(audit.read_history, self.place)
        audit.check(history, self.calls, runs, [])  # So as not to wait in vain for a broken log.
        while True:
            history = await trio.to_thread.run_sync(audit.read_history, self.place)
            left = audit.unfinished(history, self.calls)
            left += await trio.to_thread.run_sync(self.place.sql, owed)
            lagging = audit.lagging(history, map(self._last_feeds.get, engines))
            if not (left or lagging):
                break
            if trio.current_time() > deadline:
                require(not left, "every owed effect is run", f"{left}, {self.place.sql(owed)}")
                require(not lagging, "subscribers catch up", lagging)
            if audit.has_parked(history):
                await self._call(engines[0], self._make_up("retry"))
            await trio.sleep(0.1)
        await trio.to_thread.run_sync(audit.check_erasures, self.place, history, self.calls)
        for engine in engines if "compact" in self.weather.calls else ():  # To read the last base.
            await self._call(engine, Call("compact", next(self._marks)))
        for engine, key in itertools.product(engines, self.keys):
            await self._call(engine, Call("get", next(self._marks), key))


def _discard_the_table(url):
    with contextlib.closing(open_store(url)) as store:
        store.database.discard()


async def _create(url):
    async with open_engine(url, CODES[0].machines):
        pass


def play(server, seed, plant=lambda place: None, **overrides):
    """Raises Violation. Gives how often each thing has happened."""
    random, place = Random(seed), postgres.Place(server)
    weather = Weather(**vars(Weather.of(random)) | overrides)
    described, cluster = f"seed {seed}: {weather}", Cluster(place, weather, random)
    trio.run(_create, place.url)
    audit.keep_history(place)
    plant(place)
    links = [Link(server.port, weather, Random(random.random())) for _ in range(weather.engines)]

    async def run():
        with trio.fail_after(2 * _PATIENCE):
            await cluster.play(links)

    def check():
        audit.check(audit.read_history(place), cluster.calls, cluster.runs, cluster.feeds)

    try:
        try:
            trio.run(run)
        except Exception:
            check()  # What went wrong first is the likely cause of an engine's failing.
            raise
        finally:
            for link in links:
                link.close()
        check()
    except Exception as error:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        error.add_note(described)
        raise error from None
    place.sql("DROP SCHEMA {} CASCADE")
    outcomes = Counter(f"{it.kind}: {it.outcome}" for it in cluster.calls)
    return sum((it.played for it in links), outcomes + Counter(attempt=len(cluster.runs)))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model.server.cluster")
    parser.add_argument("--histories", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    options, played, failed, began = parser.parse_args(), Counter(), 0, time.monotonic()
    logging.getLogger("durafold").addHandler(logging.NullHandler())
    for seed in range(options.seed, options.seed + options.histories):
        try:
            played += play(postgres.shared(), seed)
        except Exception as error:
            failed += 1
            traceback.print_exception(error, limit=0 if isinstance(error, Violation) else None)
        progress = f"up to seed {seed}: {failed} failed, {time.monotonic() - began:.0f} s"
        print(progress, file=sys.stderr, flush=True)
    for what, count in sorted(played.items()):
        print(f"{count:>10,}  {what}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
