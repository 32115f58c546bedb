"""Calls that reach the server after their engine has given up on them, as through a pooler."""

import contextlib
from random import Random
from types import SimpleNamespace

import pytest

from durafold import open_engine
from tests.model.server.accounts import Move, account
from tests.model.server.network import Link
from tests.support import postgres


@pytest.fixture
def place():
    return postgres.Place(postgres.shared())


@pytest.fixture
def link(place):
    weather = SimpleNamespace(is_pooled=True, rate=0, mishaps=[], jitter=0)
    with contextlib.closing(Link(place.server.port, weather, Random(0))) as it:
        yield it


def through(place, link):
    return place.at(link, sslmode="disable", gssencmode="disable")


async def test_a_late_sweep_does_not_delete_the_base_that_is_being_drafted(place, link):
    async with open_engine(through(place, link), [account]) as engine:
        for key in "abc":
            await engine.send(account, key, Move(key, 1))
        place.sql("UPDATE {}.log SET erasing_after = 0, erasing_until = 0, erasing_due = 0")
        link.hold(b"DELETE FROM base_parts", until=b"SET first_seq")
        assert await engine.compact() == 4
    assert link.played["held"] == 1
    place.sql("DELETE FROM {}.table_machines")
    async with open_engine(place.url, [account]) as engine:
        assert (await engine.get(account, "a")).last == "a"
