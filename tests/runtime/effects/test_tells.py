"""Sends as effects."""

import pytest

from durafold import (
    Command,
    DefinitionError,
    Effect,
    Machine,
    MachineFault,
    Send,
    Stranded,
    Tell,
)
from durafold.blocking import open_engine
from tests.support.composed import (
    Account,
    Changed,
    Credit,
    Finish,
    Pay,
    Serve,
    SetClosed,
    Settle,
    account,
    decide_account,
    evolve_account,
    payer,
    players,
)
from tests.support.programs import eventually


def plain(to, ref):
    return Tell("account", to, Credit(ref), then=Settle(ref))


def halted(engine):
    return eventually(lambda: [it for it in engine.pending_effects() if it.failures])[0]


def settled(engine, machine, key="a"):
    return engine.wait(machine, key, lambda it: not it.owing, timeout=60)


def test_a_tell_is_delivered_in_the_commit_that_ends_it(front, location):
    async def scenario():
        async with front.open(location, [account]) as engine:
            await front.call(engine.send(account, "a", Pay("b", "1")))
            state = await front.call(engine.wait(account, "b", lambda it: it.credits, timeout=60))
            assert state.credits == ("1",)
            assert engine.state(account, "a") == Account(outcomes=("paid",))
            assert not engine.pending_effects()

    front.run(scenario)


def test_a_refusal_reaches_the_senders_machine(location):
    with open_engine(location, [account]) as engine:
        engine.send(account, "b", SetClosed())
        engine.send(account, "a", Pay("b", "1"))
        assert settled(engine, account).outcomes == ("closed",)
        assert not engine.state(account, "b").credits


def test_a_refusal_that_the_machine_does_not_take_parks_the_tell_until_a_retry(location):
    sender = payer(plain)
    with open_engine(location, [sender, account]) as engine:
        engine.send(account, "b", SetClosed())
        engine.send(sender, "a", Pay("b", "1"))
        it = halted(engine)
        assert it.parked
        assert it.error == "account 'b' refused Credit (closed), and the Tell has no refused="
        assert it.data == {"machine": "account", "key": "b", "command": "Credit"}
        engine.send(account, "b", SetClosed(False))
        engine.retry()
        settled(engine, sender)
        assert engine.state(account, "b").credits == ("1",)


def test_a_tell_that_would_stay_pending_is_parked_and_not_delivered(location):
    sender = payer(lambda to, ref: Tell(account, to, Credit(ref), then=Settle("another")))
    with open_engine(location, [sender, account]) as engine:
        engine.send(sender, "a", Pay("b", "1"))
        it = halted(engine)
        assert it.parked
        assert it.error.startswith("Settle would leave the effect pending")
        assert engine.get(account, "b") is None
        assert not engine.state(sender, "a").outcomes


@pytest.mark.parametrize(
    ("tell", "error"),
    [
        (Tell("account", "c", Finish(), Settle("1")), "machine 'account' takes Pay, Credit"),
        (Tell("account", "c", Credit("1"), Finish()), "machine 'payer' takes Pay, Credit"),
        (Tell("account", "b", Credit("1"), Settle("1"), lambda _: 1 / 0), "MachineFault"),
        (Tell("account", "b", Credit("1"), Settle("1"), lambda _: None), "not NoneType"),
    ],
)
def test_a_mistaken_tell_fails_visibly_and_sends_nothing(tmp_path, tell, error):
    sender = payer(lambda to, ref: tell)
    with open_engine(tmp_path, [sender, account]) as engine:
        engine.send(account, "b", SetClosed())
        engine.send(sender, "a", Pay("b", "1"))
        assert error in halted(engine).error
        assert engine.get(account, "c") is None


@pytest.mark.parametrize(
    "arguments",
    [
        (account, "b", Finish(), Settle("1")),
        (account, "", Credit("1"), Settle("1")),
        (account, "b", Credit("1"), Settle),
        (account, "b", Credit("1"), Settle("1"), Settle("1")),
        ("no such name!", "b", Credit("1"), Settle("1")),
    ],
)
def test_a_tell_that_can_never_work_refuses_the_command_that_would_owe_it(tmp_path, arguments):
    sender = payer(lambda to, ref: Tell(*arguments))
    with open_engine(tmp_path, [sender, account]) as engine:
        with pytest.raises(MachineFault, match="a Tell"):
            engine.send(sender, "a", Pay("b", "1"))
        assert engine.get(sender, "a") is None


def test_a_tell_has_no_subclass_and_no_handler(tmp_path):
    class Mine(Tell):
        pass

    def pending(state) -> list[Mine]:
        return []

    def handler(effect: Tell, attempt):
        pass

    with pytest.raises(DefinitionError, match=r"stands in for durafold\.Tell"):
        Machine("m", Account, decide_account, evolve_account, pending)
    with pytest.raises(DefinitionError, match="the engine runs itself"):
        open_engine(tmp_path, [account], handlers=[handler]).__enter__()


def test_a_tells_command_may_hold_a_list(tmp_path):
    class Many(Command):
        refs: list[str]

    def decide(state, command: Many, ctx):
        return [Changed("credited", it) for it in command.refs]

    target = Machine("target", Account, decide, evolve_account)
    sender = payer(lambda to, ref: Tell(target, to, Many([ref, ref]), then=Settle(ref)))
    with open_engine(tmp_path, [sender, target]) as engine:
        engine.send_all([Send(sender, "a", Pay("b", ref)) for ref in "12"])
        settled(engine, sender)
        assert sorted(engine.state(target, "b").credits) == ["1", "1", "2", "2"]


def test_a_tell_waits_visibly_for_a_process_that_has_its_target(location):
    sender = payer(plain)
    with open_engine(location, [sender]) as lacking:
        lacking.send(sender, "a", Pay("b", "1"))
        assert "waits for a process that has the machine 'account'" in halted(lacking).error
        with open_engine(location, [sender, account]) as engine:
            settled(engine, sender)
            assert engine.state(account, "b").credits == ("1",)
            types = [it.type for _, it in zip(range(4), engine.subscribe(), strict=False)]
            assert types == ["Changed", "durafold.EffectFailed", "Changed", "Changed"]


def test_a_tell_to_an_erased_instance_meets_the_initial_state(location):
    with open_engine(location, [account]) as engine:
        engine.send(account, "b", SetClosed())
        engine.erase(account, "b")
        engine.send(account, "a", Pay("b", "1"))
        settled(engine, account)
        assert engine.state(account, "b") == Account(credits=("1",))


def test_a_tell_waits_visibly_for_a_stranded_target(location):
    def failing(state, event: Changed):
        raise ValueError

    sender, broken = payer(plain), Machine("account", Account, decide_account, failing)
    with open_engine(location, [account]) as engine:
        engine.send(account, "b", Credit("0"))
    with open_engine(location, [sender, broken]) as engine:
        engine.send(sender, "a", Pay("b", "1"))
        assert halted(engine).error == "account 'b' is stranded (failing)"
    with open_engine(location, [sender, account], rollback_after=0) as engine:
        settled(engine, sender)
        assert engine.state(account, "b").credits == ("0", "1")


def test_new_code_replaces_a_pending_tell_since_none_of_it_has_happened(location):
    old = payer(plain)
    new = payer(lambda to, ref: Tell("account", to + "2", Credit(ref), then=Settle(ref)))
    with open_engine(location, [old]) as engine:
        engine.send(old, "a", Pay("b", "1"))
    with open_engine(location, [new, account]) as engine:
        settled(engine, new)
        assert engine.states(account) == {"b2": Account(credits=("1",))}


def test_a_tell_in_place_of_a_handlers_effect_in_flight_strands_the_instance(tmp_path):
    class Transfer(Effect):
        ref: str

    def pending(state) -> list[Transfer]:
        return [Transfer(ref) for _, ref in state.owing]

    old, new = Machine("payer", Account, decide_account, evolve_account, pending), payer(plain)
    with open_engine(tmp_path, [old]) as engine:
        engine.send(old, "a", Pay("b", "1"))
    with open_engine(tmp_path, [new, account]) as engine:
        assert eventually(engine.stranded)[0].reason == "uncertain"
        with pytest.raises(Stranded):
            engine.send(new, "a", Pay("b", "2"))
        assert engine.get(account, "b") is None


def test_old_code_does_not_deliver_a_tell_that_newer_code_has_charge_of(location):
    old = payer(plain)
    new = payer(lambda to, ref: Tell("account", to, Credit(ref + "!"), then=Settle(ref)))
    with open_engine(location, [old, account]) as first:
        first.send(old, "z", SetClosed())
        with open_engine(location, [new]) as second:
            second.send(new, "a", Pay("b", "1"))
            first.send(old, "y", Pay("c", "2"))
            settled(first, old, "y")
            with open_engine(location, [new, account]) as third:
                settled(third, new)
        assert first.get(account, "b").credits == ("1!",)


def test_a_machines_cached_states_do_not_depend_on_the_use_of_its_target():
    editions = set()
    for use in (False, True):
        target = Machine("account", Account, decide_account, evolve_account)
        if use:
            assert target._edition
            assert target._revision
        editions.add(payer(lambda to, ref, it=target: Tell(it, to, Credit(ref), None))._edition)
    assert len(editions) == 1


def test_an_endless_exchange_is_parked_and_goes_on_after_a_retry(location):
    ping, pong = players(20)
    with open_engine(location, [ping, pong]) as engine:
        engine.send(ping, "k", Serve(-1, "k"))
        it = halted(engine)
        assert it.parked
        assert it.error.startswith(
            "a cycle of sends or reactions has come back to this instance 20"
        )
        assert engine.state(ping, "k").hits == 21
        engine.retry()
        eventually(lambda: engine.state(ping, "k").hits > 40)
        assert halted(engine).parked


def test_the_count_of_rounds_outlasts_a_restart(location):
    ping, pong = players(60)
    with open_engine(location, [ping, pong]) as engine:
        engine.send(ping, "k", Serve(-1, "k"))
        engine.wait(ping, "k", lambda it: it.hits >= 3, timeout=60)
    with open_engine(location, [ping, pong]) as engine:
        assert halted(engine).parked
        assert engine.state(ping, "k").hits == 61


def test_a_chain_far_longer_than_max_rounds_goes_on_but_not_for_ever(location):
    ping, pong = players(2, onward=True)
    with open_engine(location, [ping, pong]) as engine:
        engine.send(ping, "k", Serve(100, "first"))
        assert engine.wait(ping, "k2", lambda it: it.to, timeout=60).left == 0
        engine.send(ping, "k", Serve(-1, "first"))
        assert halted(engine).error.startswith("a chain of sends or reactions has gone on for 200")


def test_a_fan_out_wider_than_max_rounds_is_no_cycle(location):
    sender = payer(plain)
    sender.max_rounds = 2
    with open_engine(location, [sender, account]) as engine:
        engine.send_all([Send(sender, "a", Pay("b", str(n))) for n in range(50)])
        settled(engine, sender)
        assert sorted(map(int, engine.state(account, "b").credits)) == list(range(50))
