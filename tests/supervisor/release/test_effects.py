import trio

from durafold.supervisor.release import handlers


class Racing:
    """An engine whose process ends right after the first look at it."""

    def __init__(self):
        self._states = {"web": "running"}

    def states(self, machine):
        seen, self._states = self._states, {"web": "ended"}
        return seen

    def state(self, machine, key):
        return self._states[key]

    async def wait(self, machine, key, predicate):
        if not predicate(self._states[key]):
            await trio.sleep_forever()


async def test_a_process_that_ends_between_two_looks_is_not_awaited_for_ever(autojump_clock):
    with trio.move_on_after(60) as waiting:
        await handlers._gone(Racing(), lambda states: [k for k in states if states[k] != "ended"])
    assert not waiting.cancelled_caught
