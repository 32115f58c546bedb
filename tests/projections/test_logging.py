import logging
import threading

import watchfiles

from durafold.blocking import open_engine
from durafold.projections import Projection, follow
from tests.support.machines import journal, write

count = Projection("count", int, lambda total, record: total + 1, [journal])


def test_following_adds_nothing_to_the_info_log_and_hides_none_of_the_applications(
    tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    (own := tmp_path / "own").mkdir()
    stop = threading.Event()
    with open_engine(tmp_path / "data", [journal]) as engine:
        for total in follow(count, tmp_path / "data", stop=stop):
            if total < 20:
                engine.send(journal, "k", write("a"))
                continue
            assert caplog.messages == []
            for changes in watchfiles.watch(own, rust_timeout=10, yield_on_timeout=True):
                (own / "file").touch()
                if changes:
                    break
            stop.set()
    assert [it.name for it in caplog.records] == ["watchfiles.main"]
