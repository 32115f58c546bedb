"""A suspended process that holds up effects is named."""

import contextlib
import signal

import pytest

from durafold import WaitTimeout, blocking
from durafold.runtime.effects import lookout
from tests.support import cgroups, postgres
from tests.support.fronts import location
from tests.support.invoking import invoke
from tests.support.machines import Finish, Want, Work, is_done, task
from tests.support.programs import eventually, hear, program

__all__ = ["location"]

HOLDER = """
    import time
    def work(effect: Work, attempt):
        say("working")
        time.sleep(600)
    with open_engine(sys.argv[1], [task], handlers=[work]) as engine:
        engine.send(task, "k", Want("slow"))
        sys.stdin.readline()
"""

WRITER = """
    from durafold import Machine
    def decide(state, command: Write, ctx):
        say("deciding")
        sys.stdin.readline()
    slow = Machine("journal", Journal, decide, evolve_journal)
    with open_engine(sys.argv[1], [slow]) as engine:
        engine.send(slow, "k", write("never"))
"""


def work(effect: Work, attempt):
    return Finish(effect.name)


@pytest.fixture
def lasting(location, monkeypatch):
    """On a server, a suspended process keeps its claims for one lease."""
    monkeypatch.setattr(lookout, "_LOOK_SECONDS", 0.05)
    return location + "&lease=300" if "://" in location else location


def why(location):
    return invoke("why", "k", "--data-dir", location).out


def test_a_stopped_holder_of_a_shard_is_named_by_why_doctor_a_log_line_and_a_timeout(
    lasting, caplog
):
    with (
        program(HOLDER, lasting) as holder,
        contextlib.ExitStack() as stack,
    ):
        assert hear(holder) == "working"
        engine = stack.enter_context(blocking.open_engine(lasting, [task], handlers=[work]))
        engine.send(task, "k", Want())
        named = f"process {holder.pid} "
        if "://" not in lasting:  # A server can't tell a starved process from a suspended one.
            assert named not in why(lasting)
        holder.send_signal(signal.SIGSTOP)
        eventually(lambda: named in caplog.text)
        said = "is suspended, and holds up 2 effects: resume it or end it"
        if "://" in lasting:
            said = "is suspended, cut off or dead, and holds up 1 effect until its lease runs out"
        assert said in caplog.text
        assert named in why(lasting)
        findings = invoke("doctor", "--json", "--data-dir", lasting, status=1).json["findings"]
        (finding,) = [it for it in findings if it["topic"] == "effects"]
        assert finding["level"] == "problem" and named in finding["detail"]
        with pytest.raises(WaitTimeout, match=named):
            engine.wait(task, "k", is_done, timeout=0.2)
        if "://" not in lasting:
            assert caplog.text.count(named) == 1
        holder.kill()
        if "://" in lasting:
            schema = lasting.partition("schema=")[2].partition("&")[0]
            lapse = f"UPDATE {schema}.sessions SET lease = '0' WHERE name ~ %s"
            postgres.shared().sql(lapse, [named])
        engine.wait(task, "k", is_done, timeout=60)


def test_a_dead_process_whose_lease_has_run_out_holds_up_nothing():
    place = postgres.Place(postgres.shared())
    with program(HOLDER, place.url) as holder:
        assert hear(holder) == "working"
        holder.kill()
        holder.wait()
    place.sql("UPDATE {}.sessions SET seen = seen - interval '3 seconds', lease = '1 hour'")
    assert f"process {holder.pid} " in why(place.url)
    place.sql("UPDATE {}.sessions SET lease = '0'")
    assert f"process {holder.pid} " not in why(place.url)
    invoke("doctor", "--data-dir", place.url)


@pytest.mark.thorough
def test_a_stopped_holder_of_the_logs_lock_is_named(tmp_path):
    """On a server, no lock is held while an engine decides."""
    with blocking.open_engine(tmp_path, [task]) as engine:
        engine.send(task, "k", Want())
    with program(WRITER, tmp_path) as writer:
        assert hear(writer) == "deciding"
        writer.send_signal(signal.SIGSTOP)
        eventually(lambda: f"process {writer.pid} " in why(tmp_path))


def test_a_holder_in_a_frozen_cgroup_is_named(tmp_path):
    with cgroups.scratch_group() as group, program(HOLDER, tmp_path) as holder:
        assert hear(holder) == "working"
        cgroups.join(group, holder.pid)
        (group / "cgroup.freeze").write_text("1")
        eventually(lambda: "frozen) is suspended" in why(tmp_path))
        assert f"process {holder.pid} " in why(tmp_path)
