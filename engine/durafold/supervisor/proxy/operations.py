"""Joins the proxy machine to the owner: which generation a config comes to."""

import hashlib
import itertools
from functools import partial

import msgspec
import trio

from durafold import Engine, Reader, Refused, Send, replace
from durafold.os.processes import identity
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.guardian.link import GuardianLink
from durafold.supervisor.owner.runtimes import copies
from durafold.supervisor.process import specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.proxy import status as proxy_status
from durafold.supervisor.proxy.config import ProxyConfig
from durafold.supervisor.proxy.model import KEY, PREFIX, Begin, Close, Generation, Proxy, proxy
from durafold.supervisor.proxy.program.holding import CannotListen
from durafold.supervisor.proxy.traffic import Traffic
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release
from durafold.supervisor.waiting import first_of

_POLICY = v.Policy(backoff=v.Backoff(delay=0.02, max_delay=2.0, reset_after=2.0))
_UP_PATIENCE = 10.0
_FINISH_PATIENCE = 5.0


def wire(link: GuardianLink) -> Traffic:
    async def epoch() -> int:
        await link.connection()
        return link.epoch

    return Traffic(epoch)


def configure(engine: Engine, config: ProxyConfig) -> list[Send]:
    """What makes the proxy that of the config and of this owner's code."""
    if config.listen is None:
        return close(engine)
    state, settings = engine.state(proxy, KEY), msgspec.json.encode(config.settings).decode()
    argv = [*copies.argv("durafold.supervisor.proxy.program"), config.listen, settings]
    blueprint = hashlib.blake2b(msgspec.json.encode(argv), digest_size=12).hexdigest()
    generation = Generation("", blueprint, config.listen, config.mode)
    if state.current and replace(state.current, key="") == generation:
        key = state.current.key
    else:
        unused = (f"{PREFIX}{number}" for number in itertools.count(1))
        key = next(
            it for it in unused if it not in state.keys and not engine.state(process, it).run
        )
    [spec] = specs.store([specs.Spec([*argv, key], ".")])
    return [
        Send(process, key, v.Declare(spec, _POLICY, identity.realm())),
        Send(proxy, KEY, Begin(replace(generation, key=key))),
    ]


def close(reader: Engine | Reader) -> list[Send]:
    stops = [Send(process, key, v.Stop("removed")) for key in reader.state(proxy, KEY).keys]
    return [*stops, Send(proxy, KEY, Close())] if stops else []


async def settle(engine: Engine, traffic: Traffic) -> None:
    """Waits for the current generation to take over. Refuses if it can't listen or start."""
    state = engine.state(proxy, KEY)
    if (current := state.current) is None:
        return
    with trio.move_on_after(_UP_PATIENCE):
        try:
            holding = await traffic.holding()
            await holding.obtain(current.address, current.mode, state.address, state.port)
        except CannotListen as error:
            raise Refused("cannot_listen", str(error)) from None
        if trouble := await _takeover(engine, current):
            raise Refused("proxy_failed", trouble)
        await traffic.all_in_force()


async def _takeover(engine: Engine, generation: Generation) -> str | None:
    """None once it serves, or else why it has failed twice in a row."""
    before, trouble = engine.state(process, generation.key).short_runs, None

    async def watch_it_fail() -> None:
        nonlocal trouble
        state = await engine.wait(process, generation.key, lambda it: it.short_runs > before + 1)
        trouble = proxy_status.trouble(generation.key, state)

    def is_over(now: Proxy) -> bool:
        return now.current != generation or (now.serving and now.address == generation.address)

    await first_of(watch_it_fail, partial(engine.wait, proxy, KEY, is_over))
    return trouble


async def describe(engine: Engine) -> Status | None:
    state = engine.state(proxy, KEY)
    processes = {key: engine.state(process, key) for key in state.keys}
    if not processes:
        return None
    releases = engine.state(release, RELEASES)
    return await trio.to_thread.run_sync(proxy_status.describe, ".", state, processes, releases)


async def finish(engine: Engine) -> None:
    with trio.move_on_after(_FINISH_PATIENCE):
        await engine.wait(proxy, KEY, lambda state: not state.listening)
