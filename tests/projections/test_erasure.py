"""What projections make of erased instances."""

import pytest

from durafold import DefinitionError, Send
from durafold.blocking import open_engine
from durafold.projections import InFile, Projection, ProjectionFailed, effects, project
from tests.support.fronts import location  # noqa: F401
from tests.support.machines import Want, journal, task, write


def lines(result, record):
    return [*result, getattr(record.event, "line", record.type)]


def forget(result, record):
    return [it for it in result if not it.startswith(record.key)]


def projection(**options):
    return Projection("lines", list[str], lines, machines=[journal], **options)


def test_a_kept_projection_is_told_and_does_not_rebuild(location, tmp_path):  # noqa: F811
    plain, forgetful = InFile(tmp_path / "plain"), InFile(tmp_path / "forgetful")
    with open_engine(location, [journal]) as engine:
        engine.send_all([Send(journal, key, write(f"{key}1")) for key in "ab"])
        for it, keeper in ((projection(), plain), (projection(erase=forget), forgetful)):
            assert project(it, location, keeper) == ["a1", "b1"]
        engine.erase(journal, "b")
    assert project(projection(), location, plain) == ["a1", "b1", "durafold.Erased"]
    assert project(projection(erase=forget), location, forgetful) == ["a1"]
    assert '"b1"' not in (tmp_path / "forgetful").read_text()


def test_an_event_that_was_erased_before_it_was_folded_needs_erase(location):  # noqa: F811
    with open_engine(location, [journal, task]) as engine:
        engine.send_all([Send(journal, key, write(f"{key}1")) for key in "ab"])
        engine.send_all([Send(task, key, Want()) for key in "ab"])
        engine.erase(journal, "a")
        engine.erase(task, "a", force=True)
    with pytest.raises(ProjectionFailed, match=r"event 1, of journal 'a'.*give it erase="):
        project(projection(), location)
    assert project(projection(erase=forget), location) == ["b1"]
    assert len(project(effects, location)) == 1


def test_erase_must_take_a_result_and_a_record():
    with pytest.raises(DefinitionError, match="erase must be"):
        projection(erase=lambda result: result)
