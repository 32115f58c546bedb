"""`durafold why` follows sends and reactions from instance to instance."""

import pytest

from durafold import Reaction, Send, Tell
from durafold.blocking import open_engine
from tests.support.composed import (
    AwaitNeeds,
    Begin,
    Credit,
    Finish,
    Pay,
    SetClosed,
    Settle,
    account,
    awaiting,
    payer,
    task,
)
from tests.support.fronts import location
from tests.views.support import explained, texts

__all__ = ["location"]


def await_all(effect: AwaitNeeds, reader):
    return Finish() if all(it.done for it in reader.states(task).values()) else None


def careless(effect: AwaitNeeds, reader):
    raise KeyError("a secret")


app, whole, broken = [task, account, awaiting], Reaction(await_all), Reaction(careless)
APP = ("--app", f"{__name__}:app")


def begin(data, **needs):
    with open_engine(data, [task]) as engine:
        engine.send_all(
            Send(task, key, Finish() if it is None else Begin(tuple(it)))
            for key, it in needs.items()
        )


def test_a_waiting_reaction_leads_to_the_instance_that_it_waits_for(tmp_path):
    begin(tmp_path, a="bc", b=None, c="d")
    it = explained(tmp_path, "a", *APP)
    (wait,) = it["awaiting"]
    assert wait["text"].endswith("whose reaction waits for a change of task c or task b")
    assert wait["instances"] == [{"machine": "task", "key": key} for key in "cb"]
    assert [one["key"] for one in it["related"]] == ["c", "b"]
    assert "There is no task d yet." in it["related"][0]["notes"]


def test_reactions_that_wait_for_each_other_are_told_once(tmp_path):
    begin(tmp_path, a="b", b="a")
    (other,) = explained(tmp_path, "a", *APP)["related"]
    assert other["notes"] == ["It waits for task a, which is explained above."]


def test_a_long_chain_and_a_wide_read_are_cut(tmp_path):
    done = {f"d{n}": None for n in range(50)}
    begin(tmp_path, wide=[*done, "k0"], **done, **{f"k{n}": [f"k{n + 1}"] for n in range(30)})
    it = explained(tmp_path, "wide", *APP)
    assert it["awaiting"][0]["text"].endswith("k0 or task d49 or task d48 or task d47 or 47 more")
    while it["related"]:
        it = it["related"][0]
    assert it["notes"] == ["It goes on with task k12, which is not followed here."]


@pytest.mark.parametrize(
    ("reaction", "words"),
    [
        ("whole", "waits for a change of any task"),
        ("broken", "whose reaction raises KeyError"),
        ("awaiting", "whose reaction has an answer to commit"),
        ("account", '(needs=["b"])'),
    ],
)
def test_it_says_what_a_reaction_makes_of_the_states(tmp_path, reaction, words):
    begin(tmp_path, a="b", b=None)
    it = explained(tmp_path, "a", "--app", f"{__name__}:task", "--app", f"{__name__}:{reaction}")
    assert it["awaiting"][0]["text"].endswith(words) and not it["related"]


def test_an_undelivered_send_leads_to_its_target_without_any_code(tmp_path):
    shop = payer(lambda to, ref: Tell(account, to, Credit(ref), then=Settle(ref)), "shop")
    with open_engine(tmp_path, [shop, account]) as engine:
        engine.send(account, "b", SetClosed(), cause="the bank")
        engine.send(shop, "a", Pay("b", "r"))
        engine.wait(shop, "a", lambda _: engine.pending_effects(shop)[0].parked)
    it = explained(tmp_path, "a")
    assert it["awaiting"][0]["text"] == "the delivery of Credit to account b"
    assert it["related"][0]["asked"]["cause"] == "the bank"


def test_a_delivered_command_leads_back_to_its_sender(location):
    with open_engine(location, [account]) as engine:
        engine.send(account, "a", Pay("b", "r"), cause="the cashier")
        engine.wait(account, "a", lambda state: state.outcomes)
    it = explained(location, "b", *APP)
    assert it["asked"]["cause"] == "the cashier"
    assert [link["text"] for link in it["asked"]["through"]] == ["a Tell of account a"]
    assert texts(it)[0].startswith("by a Tell of account a: changed")
    assert "after its Tell of Credit to account b" in texts(explained(location, "a", *APP))[-1]
