"""The owner's watch for parked effects, on a real engine and with a real command."""

import pytest
import trio

from durafold import AttemptFailed, Command, Effect, Event, Handler, Machine, State, open_engine
from durafold.supervisor.alert.model import alert
from durafold.supervisor.alert.wiring import Alerts
from durafold.supervisor.config.plan import Receiver
from durafold.supervisor.process.launch import Launcher
from durafold.supervisor.process.specs import Spec


class Door(State):
    is_owed: bool = False


class Turn(Command):
    pass


class Turned(Event):
    pass


class Open(Effect):
    pass


def decide(state, command: Turn, ctx):
    return [Turned()]


def evolve(state, event: Turned):
    return Door(not state.is_owed)


def pending(state) -> list[Open]:
    return [Open()] if state.is_owed else []


door = Machine("door", Door, decide, evolve, pending)


@pytest.mark.thorough
async def test_a_parked_effect_is_told_and_a_retry_is_no_recovery_until_it_succeeds(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    oiled = []

    async def open_it(effect: Open, attempt):
        if not oiled:
            raise AttemptFailed("it is stuck", park=True)
        return Turn()

    async def until_told(status):
        def is_told(state):
            return [it.told for it in state.incidents] == [status] * 2 and not state.outbox

        await engine.wait(alert, "ops", is_told)

    alerts = Alerts(Launcher(1024, "control.sock"))
    alerts.store({"ops": Receiver(("parked",), Spec(["sh", "-c", "cat >> told"], str(tmp_path)))})
    handlers = [Handler(open_it), *alerts.handlers()]
    async with open_engine(tmp_path, [alert, door], handlers=handlers) as engine:
        for key in "ab":
            await engine.send(door, key, Turn())
            await engine.wait(
                door, key, lambda _, key=key: engine.pending_effects(door, key)[0].parked
            )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(alerts.keep_watch, engine)
            await engine.read_and_send(alert, "ops", alerts.declare)
            await until_told("firing")
            await engine.retry(door)
            for key in "ab":
                await engine.wait(
                    door, key, lambda _, key=key: engine.pending_effects(door, key)[0].failures == 2
                )
            oiled.append(True)
            await engine.retry(door)
            await until_told("resolved")
            nursery.cancel_scope.cancel()
    told = (tmp_path / "told").read_text()
    assert told.count("ALERT on") == 1 and told.count("is no longer held up") == 2
    assert "Open of door a is parked: it is stuck\nOpen of door b is parked" in told
    assert "it is parked, and is next tried after `durafold retry`" in told
