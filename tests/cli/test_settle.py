"""`durafold settle`, on both stores."""

from durafold.blocking import open_engine
from durafold_projections.cli import settle
from tests.cli.deploys import (
    Share,
    corrected,
    failing,
    keys_in_flight,
    place,
    plain,
    split,
    strand,
    worker,
)
from tests.support.orders import Charge, Finish
from tests.support.programs import eventually
from tests.support.viewing import call, objects, seqs


def in_doubt(log, old, new, *keys):
    place(log, old, *keys)
    strand(log, new, len(keys))


def attempts(log, machine, count):
    with worker(log, machine, calls := {}) as engine:
        eventually(lambda: len(calls) == count)
        eventually(lambda: len(engine.stranded()) == 0)
    return calls


def test_without_a_verdict_it_shows_both_sides_and_changes_nothing(log):
    in_doubt(log, plain, corrected, "a")
    before, [key] = seqs(log, "tail"), keys_in_flight(log, "a")
    rows = [line.split() for line in call(log, "settle", "order").out.splitlines()]
    assert ["*", ".memo", '"diner"', '"dinner"'] in rows and [".total", "100", "100"] in rows
    [[doubt]] = [it["doubts"] for it in objects(log, "settle", "order", "a")]
    old = {"effect": "Charge", "data": {"total": 100, "memo": "diner"}, "idempotency_key": key}
    assert doubt["in_flight"] == [old] and doubt["wanted"][0]["data"]["memo"] == "dinner"
    assert seqs(log, "tail") == before


def test_a_running_worker_keeps_the_key_of_the_same_work_and_not_of_other_work(log):
    in_doubt(log, plain, corrected, "a", "b", "c")
    [a], [b], [c] = (keys_in_flight(log, it) for it in "abc")
    with worker(log, corrected, calls := {}):
        assert "is other work" in call(log, "settle", "order", "b", "--different").out
        assert "settled 2 effects of 2 instances" in call(log, "settle", "order", "--same").out
        eventually(lambda: len(calls) == 3)
        eventually(lambda: not objects(log, "status")[0]["stranded"])
    keys = {order: key for (order, effect), key in calls.items() if effect == Charge(100, "dinner")}
    assert (keys["a"], keys["c"]) == (a, c) and keys["b"] not in (a, b, c)


def test_a_second_verdict_changes_nothing_before_the_code_has_looked(log):
    in_doubt(log, plain, corrected, "a")
    assert len(objects(log, "settle", "order", "--same")[0]["settled"]) == 1
    before = seqs(log, "tail")
    assert call(log, "settle", "order", "--different").out == "no effect is in doubt\n"
    assert seqs(log, "tail") == before and "That is settled" in call(log, "status").out


def test_several_effects_are_paired_only_by_a_field_that_tells_them_apart(log):
    new = split(("bob", "alice"), "dinner")
    in_doubt(log, split(("alice", "bob"), "diner"), new, "a")
    before, (alice, bob) = seqs(log, "tail"), keys_in_flight(log, "a")
    for by, words in [
        ((), "say which is which with --by"),
        (("--by", "total"), "two effects with the same total"),
        (("--by", "name"), "without a field 'name'"),
        (("--by", "payer", "--by", "memo"), "no partner"),
    ]:
        assert words in call(log, "settle", "order", "--same", *by, status=1).err
    assert seqs(log, "tail") == before
    call(log, "settle", "order", "--same", "--by", "payer")
    keys = {effect.payer: key for (_, effect), key in attempts(log, new, 2).items()}
    assert keys == {"alice": alice, "bob": bob}


def test_one_effect_can_be_settled_apart_from_the_others(log):
    new = split(("carol", "alice"), "dinner")
    in_doubt(log, split(("alice", "bob"), "diner"), new, "a")
    alice, bob = keys_in_flight(log, "a")
    assert f"{alice}  {bob}" in call(log, "settle", "order").out
    call(log, "settle", "order", "--same", "--by", "payer", status=1)
    call(log, "settle", "order", "--different", "--effect", bob)
    call(log, "settle", "order", "--same", status=1)
    call(log, "settle", "order", "--same", "--by", "payer=payer")
    calls = attempts(log, new, 2)
    assert calls["a", Share("alice", 100, "dinner")] == alice
    assert calls["a", Share("carol", 100, "dinner")] not in (alice, bob)


def test_a_doubt_that_ends_before_the_lock_is_taken_is_not_settled(log, monkeypatch):
    in_doubt(log, plain, corrected, "a", "b")
    commit = settle._commit

    def overtaken(*arguments):
        with open_engine(log, [plain]) as engine:
            engine.send(plain, "a", Finish("Charge"))
        return commit(*arguments)

    monkeypatch.setattr(settle, "_commit", overtaken)
    [said] = objects(log, "settle", "order", "--same", status=1)
    assert ([it["key"] for it in said["settled"]], said["overtaken"]) == (["b"], 1)


def test_what_cannot_be_settled_is_refused_by_name(log):
    in_doubt(log, plain, failing, "a")
    for words, status, expected in [
        ("ordr", 1, "no instance of 'ordr'"),
        ("order b --same", 1, "with the key 'b'"),
        ("order a --same", 1, "pending fails on its state"),
        ("order --different --effect x", 1, "no effect in doubt has the key 'x'"),
        ("order --same --different", 2, "not both"),
        ("order --by payer", 2, "--by says how --same pairs"),
    ]:
        assert expected in call(log, "settle", *words.split(), status=status).err
