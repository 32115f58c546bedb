import dataclasses
import datetime as dt
import math
import uuid

import pytest

from durafold import AttemptFailed
from durafold.testing.canonical import EPOCH, Canon, simulated_id


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


def moment(seconds):
    return dt.datetime.fromtimestamp(seconds, dt.UTC)


@pytest.mark.parametrize(
    "hold",
    [
        lambda id: id,
        lambda id: f"/images/{id}.img",
        lambda id: id.replace("-", ""),
        lambda id: f'{{"key": "{id}"}}'.encode(),
        uuid.UUID,
        lambda id: {id: [Pair(1, id)]},
        lambda id: frozenset({id, "other"}),
        lambda id: AttemptFailed(f"no box {id}"),
    ],
)
def test_an_id_is_renamed_wherever_it_is_held(hold):
    canon = Canon(math.inf)

    def key(first, second):
        return canon.key([simulated_id(first), hold(simulated_id(second))], EPOCH)

    assert key(1, 1) == key(7, 7) != key(1, 2) == key(9, 3)


@pytest.mark.parametrize("hold", [float, int, moment])
def test_a_time_counts_by_its_distance_from_now(hold):
    canon = Canon(horizon=60)

    def key(at, now):
        return canon.key([Pair(hold(EPOCH + at), 5)], EPOCH + now)

    assert key(10, 0) == key(110, 100) != key(111, 100)
    assert key(0, 61) == key(0, 9999) != key(0, 60)
    assert key(9999, 0) != key(9998, 0)


def test_values_that_differ_in_anything_else_are_told_apart():
    values = [None, 0, 1, "1", b"1", (), (1,), [1], {1}, {1: 2}, {2: 1}, Pair(1, 2), Pair(2, 1)]
    values += [((1,), 2), (1, (2,)), AttemptFailed("a"), AttemptFailed("a", park=True)]
    canon = Canon(math.inf)
    assert len({canon.key([value], EPOCH) for value in values}) == len(values)
