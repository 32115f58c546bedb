"""A failure that is found after a handler has returned is stored with that handler's place."""

import pytest

from durafold import Send
from durafold.blocking import open_engine
from tests.support.machines import Finish, Want, Work, task, write

RESULTS = {
    "unstorable": Finish(("a tuple",)),
    "too large": Finish("x" * 2**21),
    "another machine's": write("a"),
    "another version": [Send(task, "k", Finish(), 77)],
}


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_that_is_not_committed_names_its_handler(tmp_path, kind):
    def work(effect: Work, attempt):
        return RESULTS[kind]

    with open_engine(tmp_path, [task], handlers=[work]) as engine:
        engine.send(task, "k", Want())
        engine.wait(task, "k", lambda _: engine.pending_effects()[0].error, timeout=60)
        error = engine.pending_effects()[0].error
    assert error.endswith(f" at test_result_places.py:{work.__code__.co_firstlineno}")
