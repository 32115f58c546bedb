"""When a process may start, and when its stop may go on."""

import functools
import operator
import os

import pytest
import trio

from durafold import Handler, Machine, Reader, Timer, replace
from durafold.blocking import open_engine
from durafold.os.processes import identity
from durafold.supervisor.guardian.link import GuardianLink
from durafold.supervisor.owner.model import KEY, Owner, owner
from durafold.supervisor.process import model
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.handlers import wire
from durafold.supervisor.process.reactions import reactions

IN_CHARGE = Owner("up", epoch=2, pid=7, guardian=8, linked=True)
FIRST = v.Generation(1, "id")
AFTER_DB, DEPENDENTS = v.AwaitDependencies(0, ("db",)), v.AwaitDependents(FIRST)
MET, GONE = v.NoteDependenciesMet(0), v.NoteDependentsGone(1)


class Log(Reader):
    def __init__(self, key, processes, supervisor=IN_CHARGE):
        super().__init__("process", key)
        self.processes, self.supervisor, self.searches = processes, supervisor, 0

    def get(self, machine, key):
        return self.supervisor if (machine, key) == (owner, KEY) else self.processes.get(key)

    def states(self, machine):
        self.searches += 1
        return self.processes


def running(ready=True, **policy):
    run = v.Run(FIRST, "spec", v.Child("boot", 9, 0), watcher=v.Watcher(2, 8), ready=ready)
    return v.Process("spec", v.Policy(**policy), "up", generation=1, run=run)


def leaving(**policy):
    state = running(ready=False, **policy)
    return replace(state, run=replace(state.run, stopping=v.Stopping(0, "SIGTERM", 10)))


@pytest.mark.parametrize("first", ["db", "db#0"])
def test_a_start_waits_for_every_declared_replica_without_searching_all_processes(first):
    await_dependencies = reactions()[0].function
    replicas = {first: running(), "db#1": running(), "db#2": running()}
    for slow in replicas:
        log = Log("web", {**replicas, slow: running(ready=False)})
        assert (await_dependencies(AFTER_DB, log), log.searches) == (None, 0)
    scaled_away = replace(leaving(), spec=None)
    log = Log("web", {**replicas, "db#3": scaled_away})
    assert (await_dependencies(AFTER_DB, log), log.searches) == (MET, 0)


def test_nothing_starts_on_the_word_of_an_earlier_owner():
    def answer(pid, supervisor):
        await_dependencies = reactions(lambda logged: logged.pid == pid)[0].function
        return await_dependencies(AFTER_DB, Log("web", {"db": running()}, supervisor))

    assert answer(7, IN_CHARGE) == MET
    assert answer(70, IN_CHARGE) is None, "the new owner has yet to take charge"
    assert answer(70, replace(IN_CHARGE, pid=70, epoch=3)) is None, "it has yet to see db"
    assert answer(7, replace(IN_CHARGE, linked=False)) is None


def test_an_owner_with_its_predecessor_s_pid_waits_until_it_has_taken_charge():
    """As in a container that is started again, on the same boot and volume."""
    link = GuardianLink(None, [])
    served = wire(link, None, None, None, {}, None)
    (await_dependencies,) = (it.function for it in served if v.AwaitDependencies in it._effects)
    logged = replace(IN_CHARGE, pid=os.getpid(), realm=identity.realm())
    log = Log("web", {"db": running()}, logged)
    assert await_dependencies(AFTER_DB, log) is None
    link.begin(logged.epoch)
    assert await_dependencies(AFTER_DB, log) == MET


def test_a_stop_searches_for_its_dependents_twice_however_many_end_meanwhile():
    await_dependents = reactions()[1].function
    dependents = {f"web#{number}": leaving(after=("db",)) for number in range(20)}
    log = Log("db", {"db": leaving(), "stays": running(after=("db",)), **dependents})
    for key in reversed(dependents):
        assert await_dependents(DEPENDENTS, log) is None
        log.processes[key] = replace(dependents[key], run=None)
    assert (await_dependents(DEPENDENTS, log), log.searches) == (GONE, 2)


@pytest.mark.parametrize("role", ["proxied", "companion"])
@pytest.mark.parametrize("others", [{}, {"proxy@0": running()}])
def test_requests_are_awaited_only_of_a_proxied_process_behind_a_running_proxy(role, others):
    log = Log("web:v1", {"web:v1": leaving(role=role), **others})
    answer = reactions()[1].function(DEPENDENTS, log)
    assert answer == v.NoteDependentsGone(1, requests_left=role == "proxied" and bool(others))


@pytest.mark.parametrize("others", [{}, {"db#0": running(replicas=3)}])
def test_a_start_waits_for_a_replica_that_was_adopted_before_those_below_it(others):
    await_dependencies = reactions()[0].function
    log = Log("web", {**others, "db#2": running(ready=False), "dbx#2": running(ready=False)})
    assert await_dependencies(AFTER_DB, log) is None
    log.processes["db#2"] = running()
    assert await_dependencies(AFTER_DB, log) == MET


def with_port(state, port):
    return replace(state, run=replace(state.run, port=port))


def test_a_fixed_port_is_awaited_while_its_holder_stops_and_refused_if_that_stays():
    claim_port, claim = reactions()[2].function, v.ClaimPort(FIRST, 80)
    log = Log("new", {"old": with_port(leaving(), 80), "other": with_port(running(), 81)})
    assert [claim_port(claim, log) for _ in range(3)] == [None] * 3 and log.searches == 1
    log.processes["old"] = with_port(running(), 80)
    assert claim_port(claim, log) == v.NoteNotStarted(1, "old has port 80", "no_free_port")
    log.processes["old"] = with_port(leaving(), 82)
    assert claim_port(claim, log) == v.NotePort(1, 80)


def test_a_fixed_port_that_the_first_release_had_yet_to_choose_is_claimed(tmp_path):
    def pending(state) -> list[v.ProcessEffect | Timer]:
        return [v.ChoosePort(state.run.generation, state.run.ports, None)] if state.run else []

    async def unanswered(effect, attempt):
        await trio.sleep_forever()

    rest = set(model.process.effects) - {v.ClaimPort, Timer}
    unanswered.__annotations__["effect"] = functools.reduce(operator.or_, rest)
    handlers = [reactions()[2], Handler(unanswered, trio=True)]
    earlier = Machine("process", v.Process, model.decide, model.evolve, pending)
    with open_engine(tmp_path, [earlier]) as engine:
        engine.send(earlier, "web", v.Declare("spec", v.Policy(ports=v.Ports(80, 80)), "realm"))
    options = {"handlers": handlers, "rollback_after": 0, "close_timeout": 0.01}
    with open_engine(tmp_path, [model.process], **options) as engine:
        assert engine.wait(model.process, "web", lambda state: state.port, timeout=30).port == 80
