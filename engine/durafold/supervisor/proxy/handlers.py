"""The proxy machine's handlers."""

import trio

from durafold import Attempt, Engine, Handler, Retry, Send
from durafold.supervisor.process.model import process
from durafold.supervisor.process.vocabulary import Stop
from durafold.supervisor.proxy import listeners, model
from durafold.supervisor.proxy.model import KEY, PREFIX, proxy
from durafold.supervisor.proxy.program.holding import CannotListen
from durafold.supervisor.proxy.traffic import Traffic

_RETRY = Retry(max_delay=2.0)
_LISTEN_RETRY = 1.0


def handlers(traffic: Traffic) -> list[Handler]:
    async def hold(
        effect: model.HoldListener, attempt: Attempt
    ) -> model.NoteListening | model.NoteCannotListen:
        holding, generation = await traffic.holding(), effect.generation
        while True:
            try:
                port = await holding.obtain(
                    generation.address, generation.mode, effect.former, effect.port
                )
                break
            except CannotListen as error:
                if str(error) != effect.error:
                    return model.NoteCannotListen(generation.address, str(error))
            await trio.sleep(_LISTEN_RETRY)
        if effect.known and port == effect.port:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(holding.share, listeners.GUARDIAN)
                nursery.start_soon(holding.share, generation.key)
        return model.NoteListening(generation.address, port)

    async def give_up(
        effect: model.GiveUpListener, attempt: Attempt, engine: Engine
    ) -> model.NoteGivenUp:
        for key in engine.states(process):
            if key.startswith(PREFIX):
                await engine.wait(process, key, lambda state: state.run is None)
        await (await traffic.holding()).give_up(effect.address)
        return model.NoteGivenUp()

    async def follow(effect: model.FollowRoutes, attempt: Attempt, engine: Engine) -> None:
        await traffic.follow(engine)

    async def attend(effect: model.Attend, attempt: Attempt, engine: Engine) -> None:
        fleet = await traffic.fleet()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fleet.link(effect.key).keep_current)
            while True:
                await traffic.wake(engine, await fleet.wanted(effect.key))

    async def await_serving(effect: model.AwaitServing, attempt: Attempt) -> model.NoteServing:
        await (await traffic.fleet()).accepting(effect.key)
        return model.NoteServing(effect.key)

    async def drain(effect: model.Drain, attempt: Attempt, engine: Engine) -> list[Send]:
        fleet, key = await traffic.fleet(), effect.generation.key
        # Older generations first, so that none goes on passing connections to this one.
        for other in engine.state(proxy, KEY).keys:
            if other == key:
                break
            await fleet.link(other).call("leave", successor=effect.successor)
        await fleet.emptied(key, effect.successor)
        listeners.tidy(effect.generation.address)
        return [Send(process, key, Stop("removed")), Send(proxy, KEY, model.NoteEmptied(key))]

    functions = (hold, give_up, follow, attend, await_serving, drain)
    return [
        Handler(function, retry=_RETRY, concurrency=None, interruptible=True)
        for function in functions
    ]
