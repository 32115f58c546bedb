"""What another machine needs in order to make a lease part of its own commits."""

import pytest

from durafold import Refused, Send, UsageError, cleanup
from tests.kits.cleanup.support import Things, opened, thing


def make_directory(engine, path, **options):
    cleanup.make_directory(engine, "scope", "job", path, **options)


def spawn(engine, path, **options):
    assert cleanup.spawn(engine, "scope", "job", ["mkdir", path], **options).wait() == 0


either = pytest.mark.parametrize("acquire", [make_directory, spawn])


@pytest.fixture
def things():
    return Things(stuck=["stuck"])


@pytest.fixture
def engine(tmp_path, things):
    outputs = cleanup.releaser("output", cleanup.remove_directory)
    with opened(tmp_path, things.handler, outputs) as engine:
        yield engine


def leases(engine, scope="scope"):
    return engine.state(cleanup.machine, scope).leases


def fail_to_release(engine, lease):
    """The scope as the `Release` left it, given once the first attempt has failed."""
    cleanup.hold(engine, "scope", lease, thing("stuck"))
    receipt = engine.send(cleanup.machine, "scope", cleanup.Release(lease))
    engine.wait(cleanup.machine, "scope", lambda scope: scope.lease(lease).failures)
    return receipt.state


@either
def test_commands_go_along_with_the_hold(engine, tmp_path, acquire):
    note = Send(cleanup.machine, "other", cleanup.Hold("note", (thing("a"),)))
    acquire(engine, tmp_path / "made", along=iter([note]))
    assert [it.name for it in leases(engine, "other") + leases(engine)] == ["note", "job"]
    assert (tmp_path / "made").is_dir()


@either
def test_nothing_is_acquired_if_what_goes_along_is_refused(engine, tmp_path, acquire):
    cleanup.hold(engine, "other", "busy", thing("a"))
    fence = Send(cleanup.machine, "other", cleanup.RequireClear(vacant=True))
    with pytest.raises(Refused, match="in use by lease 'busy'"):
        acquire(engine, tmp_path / "made", along=[fence])
    assert leases(engine) == () and not (tmp_path / "made").exists()


@either
def test_a_blocked_scope_refuses_what_goes_along_and_is_not_retried(
    engine, things, tmp_path, acquire
):
    fail_to_release(engine, "old")
    note = Send(cleanup.machine, "other", cleanup.Hold("note", (thing("a"),)))
    with pytest.raises(Refused) as caught:
        acquire(engine, tmp_path / "made", along=[note])
    assert (caught.value.code, things.calls) == ("cleanup_pending", ["stuck"])
    assert leases(engine, "other") == () and not (tmp_path / "made").exists()


@either
def test_a_position_puts_a_resource_after_those_already_held(engine, tmp_path, acquire):
    cleanup.hold(engine, "scope", "job", thing("a"), thing("b"))
    acquire(engine, tmp_path / "made", position=1)
    assert [it.kind == "thing" for it in leases(engine)[0].resources] == [True, False, True]


@pytest.mark.parametrize("keep", [[], ["output"]])
def test_a_directory_of_another_kind_can_be_kept_apart(engine, tmp_path, keep):
    make_directory(engine, tmp_path / "scratch")
    make_directory(engine, tmp_path / "output", kind="output")
    (tmp_path / "output" / "file").touch()
    cleanup.release(engine, "scope", keep=keep)
    assert [it for it in ("scratch", "output") if (tmp_path / it).exists()] == keep


def test_finish_reports_a_failure_since_the_given_leases_and_does_not_retry_it(engine, things):
    before = fail_to_release(engine, "job")
    with pytest.raises(cleanup.CleanupIncomplete, match="stuck is stuck"):
        cleanup.finish(engine, "scope", leases=before.leases)
    assert things.calls == ["stuck"]
    things.stuck.clear()
    cleanup.finish(engine, "scope", leases=leases(engine))
    assert leases(engine) == ()


def test_finish_waits_only_for_the_given_leases(engine, things):
    cleanup.hold(engine, "scope", "job", thing("a"))
    fail_to_release(engine, "other")
    receipt = engine.send(cleanup.machine, "scope", cleanup.Release("job"))
    cleanup.finish(engine, "scope", leases=[receipt.state.lease("job")])
    cleanup.finish(engine, "scope", leases=[])
    assert [it.name for it in leases(engine)] == ["other"] and things.calls == ["stuck", "a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"along": Send(cleanup.machine, "other", cleanup.RequireClear())}, "a list of Send"),
        ({"along": [cleanup.RequireClear()]}, "expected a Send"),
        ({"position": -1}, "position must be a whole number"),
        ({"kind": None}, "a kind must be a str"),
        ({"kind": "process_tree"}, "can't be of the kind"),
    ],
)
def test_a_bad_option_acquires_nothing(engine, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        make_directory(engine, tmp_path / "made", **options)
    assert leases(engine) == () and not (tmp_path / "made").exists()


@pytest.mark.parametrize("given", ["job", ["job"], [None], cleanup.Scope()])
def test_finish_takes_leases_and_not_their_names(engine, given):
    with pytest.raises(UsageError, match="a list of Lease"):
        cleanup.finish(engine, "scope", leases=given)


def test_remove_directory_refuses_a_bare_path(tmp_path):
    with pytest.raises(UsageError, match="release its lease"):
        cleanup.remove_directory(str(tmp_path), None)
    assert tmp_path.exists()
