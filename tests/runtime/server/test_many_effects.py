"""The effects of an instance that has many are kept beside its row."""

from durafold.blocking import open_engine
from tests.runtime.effects.test_fan_out import Done, ask, keys_of, mailing


def stored(place):
    sql = "SELECT length(data), owed, owed_changes FROM {}.table_instances WHERE key = 'k'"
    return place.sql(sql)[0]


def test_a_result_writes_its_change_and_an_erasure_leaves_none(place):
    with open_engine(place.url, [mailing]) as engine:
        engine.send(mailing, "k", ask(1000))
        whole = stored(place)[1]
        for n in range(20):
            engine.send(mailing, "k", Done((n,)))
        row, owed, changes = stored(place)
        assert row < 200 and owed == whole and len(changes) < 20 * 100
        for n in range(20, 100):
            engine.send(mailing, "k", Done((n,)))
        assert len(stored(place)[1]) < len(whole)
        engine.erase(mailing, "k", force=True)
        assert stored(place)[1:] == ("", "")


def test_lost_changes_are_noticed_and_the_table_is_rebuilt(place):
    with open_engine(place.url, [mailing]) as engine:
        engine.send(mailing, "k", ask(100))
        engine.send(mailing, "k", Done((1,)))
        keys = keys_of(engine)
    place.sql("UPDATE {}.table_instances SET owed_changes = ''")
    with open_engine(place.url, [mailing]) as engine:
        assert keys_of(engine) == keys
