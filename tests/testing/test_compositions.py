"""Sends, reactions and `read_and_send` in scenarios, in the explorer and in the checker."""

import pytest

from durafold import Machine, Reaction, Refused, Send, Tell, UsageError
from durafold.runtime.commit import reading, serving
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.waits import Waits
from durafold.testing import (
    Counterexample,
    Model,
    ReadAndSend,
    World,
    check,
    explore,
    given,
    simulate,
)
from tests.support.composed import (
    Account,
    AwaitNeeds,
    Begin,
    Begun,
    Changed,
    Credit,
    Finish,
    Finished,
    Pay,
    Serve,
    SetClosed,
    Settle,
    Task,
    account,
    awaiting,
    decide_account,
    decide_task,
    evolve_account,
    evolve_task,
    needs,
    payer,
    payments,
    players,
    task,
)

OWED = Changed("owed", "r", "b")


def pay_if_open(reader):
    if reader.state(account, "b").closed:
        raise Refused("closed", "b is closed")
    return Pay("b", f"r{len(reader.state(account, 'b').credits)}")


def as_many_credits_as_payments(scene):
    accounts = scene.states(account).values()
    return sum(len(it.credits) for it in accounts) == sum(
        it.outcomes.count("paid") for it in accounts
    )


def bank(**options):
    commands = [
        Send(account, "a", Pay("b", "x")),
        Send(account, "b", Pay("b", "y")),
        *(Send(account, "b", SetClosed(it)) for it in (True, False)),
        ReadAndSend(account, "a", pay_if_open),
    ]
    return Model([account], commands=commands, **options)


def await_an_even_count(effect: AwaitNeeds, reader):
    """It goes by two machines, and its answer comes and goes."""
    done = sum(it.done for key, it in reader.states(task).items() if key != reader.key)
    if done % 2 or reader.state(account, "b").closed:
        return None
    return [Send(task, reader.key, Finish()), Send(account, "a", Pay("b", f"t{done}"))]


def tasks(reaction=awaiting, **options):
    commands = [Send(task, "a", Begin(("j",))), Send(task, "j", Begin(("s",)))]
    commands += [Send(task, "s", Finish()), Send(account, "b", SetClosed())]
    options.setdefault("settled", lambda scene: not scene.pending(account))
    return Model([task, account], World(None, [reaction]), commands=commands, **options)


def caught(run, model, words, tmp_path, **options):
    with pytest.raises(Counterexample, match=words) as found:
        run(model, save_to=tmp_path, **options)
    return str(found.value)


def test_a_scenario_delivers_a_tell_or_its_refusal():
    paying = given(account).when(Pay("b", "r"))
    paid = paying.when_served().then(Changed("credited", "r"), Changed("settled", "r", "paid"))
    assert paid.then_pending().state_of(account, "b").credits == ("r",)
    closed = given(account, OWED).and_given(account, Changed("closed"), key="b")
    closed.when_served().then(Changed("settled", "r", "closed"))


def test_a_scenario_calls_the_real_reaction():
    waiting = given(task, Begun(("b",))).when_served(awaiting).then()
    waiting.then_pending(AwaitNeeds(("b",)))
    waiting.and_given(task, Finished(), key="b").when_served(awaiting).then(Finished())


def test_a_scenario_reads_and_sends():
    given(account).when_read(pay_if_open).then(Changed("owed", "r0", "b"))
    closed = given(account).and_given(account, Changed("closed"), key="b")
    closed.when_read(pay_if_open).then_refused("closed")


def test_a_scenario_says_why_it_can_not_serve():
    careless = payer(lambda to, ref: Tell(account, to, Credit(ref), then=Settle("other")))
    with pytest.raises(AssertionError, match="a machine that is not among those given"):
        given(careless, OWED).when_served()
    with pytest.raises(AssertionError, match="would leave the effect pending"):
        given(careless, OWED).and_given(account, key="b").when_served()
    with pytest.raises(AssertionError, match="no Tell is pending"):
        given(task, Begun(("b",))).when_served()
    with pytest.raises(UsageError, match="each Reaction"):
        given(task).when_served([awaiting])
    with pytest.raises(UsageError, match="there already"):
        given(task).and_given(task, key="a")


def test_the_explorer_tries_each_order_of_sends_and_commands(tmp_path):
    assert explore(bank(invariants=[as_many_credits_as_payments])).states > 50

    def what_was_open_is_paid(scene):
        return "closed" not in scene.state(account, "a").outcomes

    commands = [ReadAndSend(account, "a", pay_if_open), Send(account, "b", SetClosed())]
    model = Model([account], commands=commands, invariants=[what_was_open_is_paid])
    story = caught(explore, model, "what_was_open_is_paid", tmp_path)
    assert "1. read_and_send pay_if_open for account 'a'" in story
    assert "3. Tell(Credit(ref='r0') to account 'b') of account 'a' is served" in story


def test_the_explorer_finds_reactions_that_wait_for_each_other(tmp_path):
    commands = [[Send(task, "a", Begin(("b",))), Send(task, "b", Begin(("a",)))]]
    model = Model([task], World(None, [awaiting]), commands=commands)
    assert "no handler" not in caught(explore, model, "nothing more can happen", tmp_path)


def test_what_sends_deliver_is_not_left_to_users():
    model = Model([account], keys=["a"])
    explore(model, commands=1)
    assert set(model._wishes) == {Pay, SetClosed}


@pytest.mark.parametrize("run", [explore, simulate])
def test_a_reaction_that_raises_is_a_counterexample(run, tmp_path):
    def careless(effect: AwaitNeeds, reader):
        return reader.get(task, "nobody").done

    caught(run, tasks(Reaction(careless)), "careless of task .* failed: AttributeError", tmp_path)


MODELS = {
    "bank": lambda: bank(invariants=[as_many_credits_as_payments]),
    "erased": lambda: bank(force_erase=[account]),
    "tasks": tasks,
    "wholes": lambda: tasks(Reaction(await_an_even_count), erase=[task]),
    "rally": lambda: Model(both := players(10), commands=[Send(both[0], "a", Serve(3, "a"))]),
    "new bank": lambda: bank(
        new=[Machine("account", Account, decide_account, evolve_account, payments, version=2)]
    ),
    "new tasks": lambda: tasks(
        new=[Machine("task", Task, decide_task, evolve_task, needs, version=2)]
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.thorough
def test_the_engine_serves_sends_and_reactions_through_every_mishap(name):
    assert explore(MODELS[name](), commands=2, faults=1).complete
    assert simulate(MODELS[name](), histories=4).histories == 4


def test_two_tells_that_are_stored_alike_are_both_pending_across_a_deploy():
    commands = [[Send(account, "a", Pay("b", it)) for it in "xy"]]
    new = Machine("account", Account, decide_account, evolve_account, payments, version=2)
    model = Model([account], commands=commands, new=[new], invariants=[as_many_credits_as_payments])
    assert simulate(model, histories=2, steps=10).steps["send"]


@pytest.mark.thorough
def test_hypothesis_plays_sends_and_reactions():
    assert check(MODELS["wholes"](), histories=10).steps["send"] > 10
    assert check(MODELS["bank"](), histories=10).steps["send"] > 10


@pytest.mark.parametrize("run", [explore, simulate])
@pytest.mark.parametrize("how", ["in one commit", "in two"])
def test_a_send_that_is_delivered_twice_is_caught(run, how, monkeypatch, tmp_path):
    commit, decide = serving._commit, Batch.decide

    def planted(batch, work, owed, sends, read):
        if not batch.instance(("account", "b")).state.credits:
            batch.decide(sends[0], work.cause)  # As if it died before the commit of `then`.
        else:
            commit(batch, work, owed, sends, read)

    def doubled(batch, send, cause, *rest):
        if isinstance(send.command, Credit):
            decide(batch, send, cause, "", 7)
        return decide(batch, send, cause, *rest)

    if how == "in two":
        monkeypatch.setattr(serving, "_commit", planted)
    else:
        monkeypatch.setattr(Batch, "decide", doubled)
    model = Model([account], commands=[Pay("b", "r")])
    caught(run, model, "delivered twice|lacks Settle", tmp_path)


@pytest.fixture
def stale_reads(monkeypatch):
    """Each function reads the state that the one before it should have."""
    get, last = reading.BatchReader.get, {}

    def planted(reader, machine, key):
        fresh, place = get(reader, machine, key), (reader._batch._fold, machine, key)
        stale, last[place] = last.get(place, fresh), fresh
        return stale

    monkeypatch.setattr(reading.BatchReader, "get", planted)


@pytest.mark.thorough
def test_a_reaction_that_commits_on_a_stale_read_is_caught(stale_reads, tmp_path):
    def await_open(effect: AwaitNeeds, reader):
        return None if reader.state(account, "b").closed else Finish()

    caught(simulate, tasks(Reaction(await_open)), "though await_open has no answer", tmp_path)


@pytest.mark.thorough
def test_a_request_that_commits_on_a_stale_read_is_caught(stale_reads, tmp_path):
    caught(simulate, bank(), "the commit of read_and_send for account 'a'", tmp_path)


@pytest.mark.thorough
def test_a_missed_wake_up_is_caught(monkeypatch, tmp_path):
    monkeypatch.setattr(Waits, "follow", lambda self, entries: {})
    caught(simulate, tasks(), "is not woken, though its reaction has an answer", tmp_path)
