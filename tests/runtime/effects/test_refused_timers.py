"""A timer whose command is refused stays pending, and is tried again."""

import trio

from durafold import Machine, Refused
from durafold.testing.disk import Drive
from tests.support.hosts import simulated
from tests.support.machines import Alarm, Arm, Ring, decide_alarm, evolve_alarm, pending_alarm


async def test_a_timer_whose_command_was_refused_fires_at_once_on_retry(autojump_clock):
    def decide(state, command: Arm | Ring, ctx):
        if isinstance(command, Ring) and is_broken:
            raise Refused("broken")
        return decide_alarm(state, command, ctx)

    is_broken, flaky = True, Machine("alarm", Alarm, decide, evolve_alarm, pending_alarm)
    async with simulated(Drive(), [flaky]) as engine:
        await engine.send(flaky, "k", Arm(1))
        await engine.wait(flaky, "k", lambda _: engine.pending_effects()[0].failures, timeout=2)
        is_broken, retried_at = False, trio.current_time()
        assert len(await engine.retry()) == 1
        await engine.wait(flaky, "k", lambda it: it.rang_at, timeout=1)
        assert trio.current_time() == retried_at
