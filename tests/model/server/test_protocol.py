"""Every state of three small models of the protocol on a server, and a flaw in each part."""

import pytest

from tests.model.server.claims import Claims
from tests.model.server.commits import Commits, Erase, Send
from tests.model.server.search import Broken, search
from tests.model.server.turns import Turns

A, B = 0, 1
BOTH = Send(((A, 1), (B, 1)), id="once")


def add(key, amount):
    return Send(((key, amount),))


SCRIPTS = {
    "transfers": ([add(A, 1), Send(((A, -1), (B, 1)))], [add(A, -1), Send(((B, 1), (A, 1)))]),
    "a repeat after an erasure": ([BOTH, Erase(A)], [add(A, 1), BOTH]),
    "a repeat by its sender": ([BOTH, BOTH], [add(A, -1), Erase(B)]),
    "a key is used again": ([add(A, 1), add(A, -1)], [Erase(A), add(A, 2)]),
    "three engines": ([BOTH], [BOTH], [Erase(A)]),
}
MISHAPS = [1, pytest.param(2, marks=pytest.mark.soak)]
ANSWERED, RUN, THROUGH = (
    "every sender is answered",
    "every owed effect is run",
    "a contended sender gets through",
)


@pytest.mark.parametrize("mishaps", MISHAPS)
@pytest.mark.parametrize("name", SCRIPTS)
def test_commits_are_serializable_and_their_outcomes_true(name, mishaps):
    assert search(Commits(*SCRIPTS[name], mishaps=mishaps), ANSWERED) > 1000


@pytest.mark.parametrize("mishaps", MISHAPS)
def test_an_effect_has_one_holder_and_is_run_in_the_end(mishaps):
    assert search(Claims(2, mishaps), RUN) > 1000


def test_nobody_in_line_is_overtaken_more_than_once_for_each_rival():
    assert search(Turns(3), THROUGH) > 1000


@pytest.mark.parametrize(
    ("flaw", "name", "guarantee"),
    [
        ("no lock", "transfers", "seq has no gaps and one order"),
        ("absent keys are not checked", "three engines", "(commits|refusals) are serializable"),
        ("refusals are not checked", "transfers", "refusals are serializable"),
        ("versions are compared", "a key is used again", "commits are serializable"),
        ("each key commits alone", "a repeat after an erasure", "send_all is atomic"),
        ("ids are not checked", "a repeat by its sender", "a command id commits once"),
        ("no void", "transfers", "a reported outcome is true"),
        ("old voids are forgotten", "transfers", "a reported outcome is true"),
        ("the void takes no lock", "transfers", "a reported outcome is true"),
        ("settling ignores compaction", "transfers", "a reported outcome is true"),
    ],
)
def test_a_flaw_in_commits_is_caught(flaw, name, guarantee):
    mishaps = 2 if "compaction" in flaw else 1  # That is one, and the lost answer another.
    with pytest.raises(Broken, match=guarantee):
        search(Commits(*SCRIPTS[name], mishaps=mishaps, flaw=flaw), ANSWERED)


@pytest.mark.parametrize(
    ("flaw", "guarantee"),
    [
        ("no fence", "a fenced holder commits nothing"),
        ("no takeover", RUN),
        ("a trade does not lock its session", RUN),
        ("lost claims are not let go", RUN),
        ("parking frees the row", "an effect has one valid holder"),
        ("trades have no numbers", "one valid holder|uncertain is truthful"),
        ("a commit takes while a trade is lost", "one valid holder|uncertain is truthful"),
        ("a return forgets the attempt", "uncertain is truthful"),
        ("a resumed effect is new", "uncertain is truthful"),
    ],
)
def test_a_flaw_in_claims_is_caught(flaw, guarantee):
    with pytest.raises(Broken, match=guarantee):
        search(Claims(2, 1, flaw), RUN)


@pytest.mark.parametrize(
    "flaw",
    [
        "no places",
        "a conflict loses the place",
        "a place never runs out",
        "all in line wait for each other",
    ],
)
def test_a_flaw_in_the_line_is_caught(flaw):
    with pytest.raises(Broken, match=THROUGH):
        search(Turns(3, flaw), THROUGH)
