"""What an instance makes of its two processes and their cgroups."""

import pytest

from durafold import Reader, Send, replace
from durafold.kits.cleanup.model import Lease, Resource, Scope
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.instance import model, reactions
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.state import Instance, Setup, Wait, WakeCycle
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.testing import given

HOST, APP, LITESTREAM = "host", "instance@host", "litestream@host"
SETUP = Setup("spec", store="store")
STOPPING = WakeCycle("id", SETUP, "halting", wait=Wait("stopped"))
CLOSING = Lease("generation", (Resource("cgroup", "path"),), releasing=True)
STUCK = replace(CLOSING, failures=1, error="busy")


class States(Reader):
    def __init__(self, cycle, lease=None, litestream="spec", suspended=False):
        super().__init__(instance.name, HOST)
        self.found = {
            HOST: Instance(SETUP, suspended=suspended, stint=cycle),
            LITESTREAM: p.Process(litestream),
            scope_of(APP): Scope((lease,) if lease else ()),
        }

    def get(self, machine, key):
        return self.found.get(key)

    def states(self, machine):
        return {key: state for key, state in self.found.items() if type(state) is machine.state}


def answer(reader):
    return reactions.stop_app(v.StopApp(reader.found[HOST].stint), reader)


def test_an_app_is_told_to_stop_in_the_commit_that_begins_the_wait():
    assert answer(States(replace(STOPPING, wait=None))) == [
        Send(process, APP, p.Stop("removed")),
        Send(instance, HOST, v.NoteWaiting("id", "halting", Wait("stopped"))),
    ]


@pytest.mark.parametrize("lease", [CLOSING, STUCK])
def test_an_app_has_not_stopped_until_its_cgroup_has_closed(lease):
    assert answer(States(STOPPING, lease)) is None
    assert answer(States(STOPPING)) == v.NoteDone("id", "halting")


def test_down_waits_for_a_cgroup_that_is_closing():
    reader = States(STOPPING, CLOSING, suspended=True)
    assert answer(reader) is None and reactions.first_unparked(reader) == HOST


def test_down_goes_on_without_a_stuck_instance_once_its_litestream_is_told_to_stop():
    reader = States(STOPPING, STUCK, suspended=True)
    assert reactions.first_unparked(reader) == HOST
    stop, note = answer(reader)
    assert stop == Send(process, LITESTREAM, p.Stop("removed"))
    after = States(replace(STOPPING, wait=note.command.wait), STUCK, None, suspended=True)
    assert answer(after) is None and reactions.first_unparked(after) is None


def launching(*more):
    woken = v.InstanceDeclared(Setup("spec")), v.WakeRequested(), v.WakeBegun("id")
    ready = v.FreshBootChosen(), v.DatabaseReady(), v.LaunchBegun(False)
    return given(instance, *woken, *ready, *more)


def test_a_launch_that_is_reported_after_a_park_began_is_dropped():
    late = v.NoteWaiting("id", "launching", Wait("ready", "socket"))
    launching().when(late).then(v.WaitBegun(late.wait))
    launching(v.ParkRequested("asked"), v.ParkBegun("asked")).when(late).then()


def test_an_instance_without_a_replica_is_parked_only_once_its_socket_is_removed():
    parking = v.ParkRequested("asked"), v.ParkBegun("asked"), v.RequestsDrained()
    stopped = v.AppStopped(), v.DetachBegun()
    launching(*parking).when(v.NoteDone("id", "halting")).then(*stopped)
    launching(*parking, *stopped).when(v.NoteDone("id", "detaching")).then(v.InstanceParked())


def test_a_park_during_the_launch_still_tells_the_app_to_stop():
    parking = v.ParkRequested("asked"), v.ParkBegun("asked"), v.RequestsDrained()
    state = launching(v.WaitBegun(Wait("ready", "socket")), *parking).state
    assert [effect.stint.wait for effect in model.pending(state)] == [None]
