"""A commit or a read that meets trouble on the server says so, and the engine goes on."""

import pytest

from durafold import OutcomeUnknown, Send
from durafold.blocking import open_engine
from durafold.core.errors import Unreachable
from durafold.log.server import Busy
from durafold.log.table.database import TableLost
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.request import Request
from tests.support.machines import journal, write


def sending(line):
    return Request(Batch.send, ([Send(journal, "k", write(line))], "", ""))


def commit_meeting(error, engine, monkeypatch, requests):
    """One batch, whose round trip ends with `error`."""

    def commit(*arguments):
        raise error

    with engine._ledger.mutex, monkeypatch.context() as patch:
        patch.setattr(engine._ledger.server, "commit", commit)
        engine._ledger.commit(requests)


def needing_no_instance():
    return Request(lambda batch: "answered")


def test_an_interrupted_commit_is_in_doubt_and_the_engine_goes_on(place, monkeypatch):
    answered, interrupted = needing_no_instance(), sending("a")
    with open_engine(place.url, [journal]) as engine:
        with pytest.raises(KeyboardInterrupt):
            commit_meeting(KeyboardInterrupt(), engine, monkeypatch, [answered, interrupted])
        assert answered.unwrap() == "answered"
        with pytest.raises(OutcomeUnknown, match="repeat it by its id"):
            interrupted.unwrap()
        assert engine.send(journal, "k", write("b")).state.lines == ("b",)


def test_an_outage_holds_up_only_the_requests_that_need_the_server(place, monkeypatch):
    answered, held_up = needing_no_instance(), sending("a")
    with open_engine(place.url, [journal]) as engine:
        commit_meeting(Unreachable("no answer"), engine, monkeypatch, [answered, held_up])
        assert answered.unwrap() == "answered" and not held_up.settled
        assert engine._call(held_up)[0].state.lines == ("a",)


def test_a_lost_answer_puts_in_doubt_only_what_was_sent(place, monkeypatch):
    monkeypatch.setattr("durafold.runtime.server.ledger.FULL_BYTES", 1)
    sent, behind = sending("a"), sending("b")
    with open_engine(place.url, [journal]) as engine:
        commit_meeting(OutcomeUnknown("no answer"), engine, monkeypatch, [sent, behind])
        with pytest.raises(OutcomeUnknown):
            sent.unwrap()
        assert not behind.settled
        assert engine._call(behind)[0].state.lines == ("b",)


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_a_read_gives_up_on_a_table_that_is_lost_again_and_again(place, monkeypatch, is_rebuilt):
    with open_engine(place.url, [journal]) as engine:
        engine.send(journal, "k", write("a"))
        look = engine._ledger.server.look

        def lose(seats, most_keys, *trade):
            if is_rebuilt and not trade:  # The look with which a new table is opened.
                return look(seats, most_keys)
            raise TableLost("the table of instances was deleted or replaced")

        with engine._ledger.mutex, monkeypatch.context() as patch:
            patch.setattr(engine._ledger.server, "look", lose)
            with pytest.raises(TableLost):
                engine._ledger.catch_up()
        assert engine.get(journal, "k").lines == ("a",)


def test_a_read_that_a_lock_holds_up_fails_rather_than_give_an_old_state(place, monkeypatch):
    def wait_in_vain(*arguments):
        raise Busy("another transaction has kept a lock for too long")

    with open_engine(place.url, [journal]) as engine:
        engine.send(journal, "k", write("a"))
        with monkeypatch.context() as patch:
            patch.setattr(engine._ledger.server, "look", wait_in_vain)
            with pytest.raises(Busy):
                engine.get(journal, "k")
        assert engine.get(journal, "k").lines == ("a",)
