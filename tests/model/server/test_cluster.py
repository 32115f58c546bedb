"""Real engines behind bad links, with the server's functions as they are and with faults."""

import re

import pytest

from tests.model.server.audit import Violation
from tests.model.server.cluster import CALLS, play
from tests.model.server.network import MISHAPS
from tests.support import postgres

_MOST_HISTORIES = 40
"""For a planted fault. Most are caught in the first."""
CALM = {
    "mishaps": [],
    "jitter": 0,
    "engines": 2,
    "versions": 1,
    "calls": ["send", "send_all", "repeat"],
}
INSTANCES, IDS = "WHERE s <> coalesce(\n", "WHERE s <> coalesce((SELECT seq FROM table_receipts"


@pytest.mark.thorough
@pytest.mark.parametrize("is_pooled", [False, True])
def test_engines_behind_bad_links_make_one_true_history(is_pooled):
    everything = {"calls": list(CALLS), "mishaps": list(MISHAPS), "rate": 0.015, "senders": 2}
    played = play(postgres.shared(), is_pooled, is_pooled=is_pooled, **everything)
    assert played["send: done"] and played["attempt"] and any(played[it] for it in MISHAPS)


def planting(function, right, wrong):
    def plant(place):
        [(source,)] = place.sql(f"SELECT pg_get_functiondef('{{}}.{function}'::regproc)")
        assert right in source, f"{function} has changed: plant this fault in another way"
        place.server.sql(f"SET search_path = {place.schema}; {source.replace(right, wrong)}")

    return plant


FAULTS = {
    "absent keys are not checked": (
        planting("commit_batch", INSTANCES, INSTANCES.replace("WHERE", "WHERE s > 0 AND")),
        {"keys": 12},
        "serializable",
    ),
    "refusals are not checked": (
        planting("commit_batch", INSTANCES, INSTANCES.replace("WHERE", "WHERE count > 0 AND")),
        {"senders": 1},
        "answers that append nothing are serializable",
    ),
    "ids are not checked": (
        planting("commit_batch", IDS, IDS.replace("WHERE", "WHERE false AND")),
        {},
        "a command id commits once|answers that append nothing",
    ),
    "no void": (
        planting("commit_batch", "FROM voids WHERE", "FROM voids WHERE false AND"),
        {"mishaps": ["late"], "rate": 0.08, "aim": b"commit_batch", "is_pooled": True, "keys": 50},
        "a call commits once|a reported outcome is true",
    ),
    "no fence": (
        planting("commit_batch", "cardinality(fences) > 0", "false"),
        {"mishaps": ["freeze"], "rate": 0.2, "aim": b"during:", "keys": 12},
        "a fenced holder commits nothing",
    ),
    "no takeover": (
        planting("end_sessions", "SET holder = NULL", "SET holder = holder"),
        {"mishaps": ["freeze"], "rate": 0.2, "aim": b"during:"},
        "every owed effect is run",
    ),
    "a held effect is taken": (
        planting("trade_effects", "WHERE holder IS NULL", "WHERE holder IS DISTINCT FROM session"),
        {},
        "an effect has one valid holder|uncertain is truthful",
    ),
}


QUICK = ("refusals are not checked", "no void", "a held effect is taken")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(it, marks=pytest.mark.thorough if it in QUICK else pytest.mark.soak)
        for it in FAULTS
    ],
)
def test_a_fault_in_the_servers_functions_is_caught(fault):
    plant, weather, guarantee = FAULTS[fault]
    for seed in range(_MOST_HISTORIES):
        try:
            play(postgres.shared(), seed, plant, **CALM | {"length": 60} | weather)
        except Violation as found:  # It may also break others, further on.
            if re.search(guarantee, str(found)):
                return
    pytest.fail(f"no history showed that it is not true that {guarantee}")
