"""The command that is sent when an effect's attempts run out."""

import time

import pytest

from durafold import AttemptFailed, DefinitionError, Handler, Retry, blocking
from tests.runtime.effects.test_pools import Move, Work, chore
from tests.support.programs import eventually


def give_up(effect, message, uncertain):
    return Move("", f"{message}, {'perhaps' if uncertain else 'not'} done")


def run_out(front, location, errors, **options):
    """The notes, the last commit's events and the parked effects, once no attempt is left."""

    def fail(effect: Work, attempt):
        raise errors[attempt.number - 1]

    options = {"retry": Retry(attempts=len(errors), delay=0), "on_give_up": give_up} | options

    async def scenario():
        async with front.open(location, [chore], handlers=[Handler(fail, **options)]) as engine:
            await front.call(engine.send(chore, "a", Move("garden")))
            await front.until(lambda: all(it.parked for it in engine.pending_effects()))
            entries = [it for chunk in engine._ledger.store.reader(1).chunks() for it in chunk]
            last = [it.type for it in entries if it.seq >= (entries[-1].commit or entries[-1].seq)]
            return engine.state(chore, "a").notes, last, len(engine.pending_effects())

    return front.run(scenario)


def test_the_command_is_sent_once_in_place_of_parking(front, location):
    errors = [AttemptFailed("rain"), AttemptFailed("snow")]
    assert run_out(front, location, errors) == (("snow, perhaps done",), ["Moved"], 0)


DECLINED = AttemptFailed("no", uncertain=False)


@pytest.mark.parametrize("front", ["trio"], indirect=True)
class TestOnAFolder:
    @pytest.mark.parametrize(
        ("errors", "note"),
        [
            ([DECLINED] * 3, "no, not done"),
            ([TimeoutError(), DECLINED, DECLINED], "no, perhaps done"),
            ([DECLINED, AttemptFailed("no"), DECLINED], "no, perhaps done"),
            ([AttemptFailed("no", park=True, uncertain=False), None], "no, not done"),
        ],
    )
    def test_it_is_certain_only_if_every_attempt_did_nothing(self, front, tmp_path, errors, note):
        assert run_out(front, tmp_path, errors)[0] == (note,)

    def test_an_effect_that_it_leaves_pending_is_parked_in_that_commit(self, front, tmp_path):
        outcome = run_out(front, tmp_path, [DECLINED], on_give_up=lambda *_: Move("garden", "oh"))
        assert outcome == (("oh",), ["Moved", "durafold.EffectParked"], 1)

    @pytest.mark.parametrize("hook", [lambda *_: Move("nowhere"), lambda *_: 1 / 0])
    def test_the_effect_is_parked_if_it_can_not_be_sent(self, front, tmp_path, hook):
        outcome = run_out(front, tmp_path, [DECLINED], on_give_up=hook)
        assert outcome == ((), ["durafold.EffectParked"], 1)

    @pytest.mark.parametrize(("place", "notes"), [("garden", ("ouch",)), ("nowhere", ())])
    def test_it_follows_on_failure_even_if_that_is_refused(self, front, tmp_path, place, notes):
        outcome = run_out(front, tmp_path, [DECLINED], on_failure=lambda *_: Move(place, "ouch"))
        assert outcome[0] == (*notes, "no, not done")


def test_a_function_with_other_parameters_is_refused():
    def work(effect: Work, attempt): ...

    with pytest.raises(DefinitionError, match=r"\(effect, message, uncertain\)"):
        Handler(work, on_give_up=lambda effect, message: Move(""))


def test_it_waits_for_a_thread_that_has_timed_out(tmp_path):
    def linger(effect: Work, attempt):
        eventually(lambda: attempt.cancelled)
        time.sleep(0.05)
        order.append("returned")

    def report(*failure):
        order.append("given up")
        return give_up(*failure)

    order, handler = [], Handler(linger, retry=Retry(attempts=1), timeout=0.01, on_give_up=report)
    with blocking.open_engine(tmp_path, [chore], handlers=[handler]) as engine:
        engine.send(chore, "a", Move("garden"))
        state = engine.wait(chore, "a", lambda it: it.notes, timeout=30)
    assert order == ["returned", "given up"] and state.notes[0].endswith("perhaps done")
