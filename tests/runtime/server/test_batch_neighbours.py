"""What a server's commit remembers of each instance does not depend on the others in it."""

from datetime import timedelta

from durafold import Machine, Send
from durafold.blocking import open_engine
from durafold.log.instances import MANY
from tests.support.machines import (
    Drop,
    Journal,
    Want,
    decide_journal,
    evolve_journal,
    task,
    write,
)


def test_one_commit_changes_the_effects_of_a_large_instance_and_of_a_small_one(place):
    names = [str(n) for n in range(MANY + 1)]
    with open_engine(place.url, [task]) as engine:
        engine.send_all([Send(task, "large", Want(name)) for name in names])
        engine.send_all([Send(task, "small", Want("0")), Send(task, "large", Drop("0"))])
    with open_engine(place.url, [task]) as engine:
        pending = {(it.key, it.data["name"]) for it in engine.pending_effects()}
    assert pending == {("small", "0"), *(("large", name) for name in names[1:])}


def test_an_old_command_id_is_remembered_until_it_leaves_the_window(place):
    options = {"command_window": 2, "remember_ids": timedelta()}
    forgetful = Machine("journal", Journal, decide_journal, evolve_journal, **options)
    with open_engine(place.url, [forgetful]) as engine:

        def is_duplicate(id):
            return engine.send(forgetful, "k", write(id), command_id=id).duplicate

        assert [is_duplicate(id) for id in "aba"] == [False, False, True]
        assert [is_duplicate(id) for id in "cda"] == [False, False, False]
