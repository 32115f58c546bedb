"""Reactions, and requests that read before they send."""

import contextlib
import functools
import threading
import time

import pytest
import trio

import durafold
from durafold import (
    DefinitionError,
    Effect,
    Machine,
    MachineFault,
    Reaction,
    Reader,
    Refused,
    Retry,
    Send,
    StorageError,
    Stranded,
    Timer,
    UsageError,
)
from durafold.blocking import open_engine
from durafold.runtime.commit import waits
from durafold.runtime.commit.batch import Batch
from durafold.runtime.host import Host
from tests.support.composed import (
    Account,
    AwaitNeeds,
    Begin,
    Begun,
    Changed,
    Credit,
    Finish,
    Finished,
    NoteHit,
    Serve,
    SetClosed,
    Task,
    account,
    await_needs,
    awaiting,
    chaser,
    decide_account,
    decide_task,
    evolve_task,
    task,
)
from tests.support.programs import eventually


def halted(engine):
    return eventually(lambda: [it for it in engine.pending_effects() if it.failures])[0]


def done(engine, key, machine=task):
    return engine.wait(machine, key, lambda it: it.done, timeout=60).done


def counting(calls):
    def count(effect: AwaitNeeds, reader):
        calls.append(reader.key)
        return await_needs(effect, reader)

    return Reaction(count)


def is_at_rest(engine):
    runtime = engine._runtime
    return not runtime.effects.instances() and not runtime.ledger.claims.held


def test_a_reaction_waits_for_all_that_it_needs(front, location):
    async def scenario():
        calls = []
        async with front.open(location, [task], handlers=[counting(calls)]) as engine:
            await front.call(engine.send(task, "parent", Begin(("a", "b"))))
            await front.until(lambda: calls)
            await front.call(engine.send(task, "a", Finish()))
            await front.until(lambda: len(calls) >= 2)
            assert not engine.state(task, "parent").done
            await front.call(engine.send(task, "b", Finish()))
            state = await front.call(engine.wait(task, "parent", lambda it: it.done, timeout=60))
            assert state == Task(done=1)

    front.run(scenario)


def test_a_waiting_reaction_holds_nothing_and_is_called_only_for_what_it_read(location):
    calls = []
    with open_engine(location, [task], handlers=[counting(calls)]) as engine:
        engine.send(task, "parent", Begin(("a",)))
        eventually(lambda: calls and is_at_rest(engine))
        seq, calls[:] = engine.seq, []
        engine.send(task, "other", Begin(("b",)))
        engine.send(task, "b", Finish())
        done(engine, "other")
        assert "parent" not in calls
        assert engine.seq == seq + 3


def test_another_engines_commit_wakes_a_reaction(location):
    calls = []
    with (
        open_engine(location, [task], handlers=[counting(calls)]) as worker,
        open_engine(location, [task]) as web,
    ):
        web.send(task, "parent", Begin(("a",)))
        eventually(lambda: calls and is_at_rest(worker))
        web.send(task, "a", Finish())
        assert done(web, "parent") == 1


def test_new_code_judges_again_what_old_code_left_waiting(location):
    def never(effect: AwaitNeeds, reader):
        calls.append(reader.get(task, "a"))

    calls = []
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(open_engine(location, [task], handlers=[Reaction(never)]))
        old.send_all([Send(task, "a", Finish()), Send(task, "parent", Begin(("a",)))])
        eventually(lambda: calls and is_at_rest(old))
        with open_engine(location, [task], handlers=[awaiting]) as new:
            stack.close()
            assert done(new, "parent") == 1


def test_an_erasure_wakes_a_reaction(location):
    def gone(effect: AwaitNeeds, reader):
        calls.append(1)
        return None if reader.get(task, "a") else Finish()

    calls = []
    with open_engine(location, [task], handlers=[Reaction(gone)]) as engine:
        engine.send_all([Send(task, "a", Finish()), Send(task, "parent", Begin(("a",)))])
        eventually(lambda: calls and is_at_rest(engine))
        engine.erase(task, "a")
        assert done(engine, "parent") == 1


def test_a_reaction_that_reads_a_whole_machine_sees_new_instances(location):
    def enough(effect: AwaitNeeds, reader):
        calls.append(1)
        if len(keys := reader.states(account)) < 2:
            return None
        return [Send(task, reader.key, Finish()), *(Send(account, it, SetClosed()) for it in keys)]

    calls = []
    with open_engine(location, [task, account], handlers=[Reaction(enough)]) as engine:
        engine.send(task, "parent", Begin(("x",)))
        for key in "ab":
            eventually(lambda: calls and is_at_rest(engine))
            calls.clear()
            engine.send(account, key, Credit("1"))
        done(engine, "parent")
        assert [it.closed for it in engine.states(account).values()] == [True, True]


def test_a_change_outside_an_effects_identity_wakes_its_reaction(location):
    class Await(Effect, identity=()):
        needs: tuple[str, ...]

    def pending(state) -> list[Await]:
        return [Await(state.needs)] if state.needs else []

    def react(effect: Await, reader):
        calls.append(1)
        return Finish() if effect.needs == ("nothing",) else None

    calls, machine = [], Machine("task", Task, decide_task, evolve_task, pending)
    with open_engine(location, [machine], handlers=[Reaction(react)]) as engine:
        engine.send(machine, "parent", Begin(("a",)))
        eventually(lambda: calls and is_at_rest(engine))
        engine.send(machine, "parent", Begin(("nothing",)))
        assert done(engine, "parent", machine) == 1


@pytest.mark.parametrize("is_file_lost", [False, True])
def test_more_waits_than_memory_holds_are_all_woken(location, monkeypatch, is_file_lost):
    monkeypatch.setattr(Host, "waits_in_memory", 10)
    monkeypatch.setattr(Host, "queue_length", 8)
    calls, keys = [], [str(n) for n in range(150)]
    with open_engine(location, [task], handlers=[counting(calls)], cache_bytes=1 << 16) as engine:
        engine.send_all([Send(task, it, Begin((f"{it}\0child",))) for it in keys])
        eventually(lambda: {*calls} == {*keys} and is_at_rest(engine))
        assert len(engine._view.waits._by_id) <= 10
        if is_file_lost:
            monkeypatch.setattr(waits, "_FIND", "SELECT ? FROM a_damaged_file")
        engine.send_all([Send(task, f"{it}\0child", Finish()) for it in keys])
        assert {done(engine, it) for it in keys} == {1}


def raises(effect: AwaitNeeds, reader):
    raise ValueError("a secret")


def reads_nothing(effect: AwaitNeeds, reader):
    return None


def ends_nothing(effect: AwaitNeeds, reader):
    return [Send(account, "b", Credit("1"))]


def returns_an_event(effect: AwaitNeeds, reader):
    return Finished()


def is_refused(effect: AwaitNeeds, reader):
    closing = [Send(account, "b", it) for it in (SetClosed(), Credit("1"))]
    return [Send(task, reader.key, Finish()), *closing]


@pytest.mark.parametrize(
    ("function", "error", "is_parked"),
    [
        (raises, "MachineFault (machine_fault) at test_reactions.py", False),
        (reads_nothing, "its reaction returned None without reading a state", True),
        (ends_nothing, "its result would leave the effect pending", True),
        (returns_an_event, "returns_an_event returned a Finished", False),
        (is_refused, "Refused (closed)", False),
    ],
)
def test_a_reaction_that_goes_wrong_says_so_and_sends_nothing(location, function, error, is_parked):
    with open_engine(location, [task, account], handlers=[Reaction(function)]) as engine:
        engine.send(task, "parent", Begin(("a",)))
        it = halted(engine)
        assert it.error.startswith(error)
        assert "secret" not in it.error
        assert it.parked == is_parked
        assert engine.get(account, "b") is None
        assert not engine.state(task, "parent").done


def test_a_reaction_that_waits_after_a_failure_is_no_longer_failing(location):
    def wary(effect: AwaitNeeds, reader):
        assert reader.get(task, "mended")
        return await_needs(effect, reader)

    reaction = Reaction(wary, retry=Retry(delay=0.01, max_delay=0.05))
    with open_engine(location, [task], handlers=[reaction]) as engine:
        engine.send(task, "parent", Begin(("a",)))
        halted(engine)
        engine.send(task, "mended", Finish())
        eventually(lambda: engine.pending_effects()[0].retry_at is None and is_at_rest(engine))
        engine.send(task, "a", Finish())
        assert done(engine, "parent") == 1


@pytest.mark.parametrize("error", [StorageError("the disk is away"), RuntimeError()])
def test_a_failed_read_is_not_for_the_reaction_to_catch(tmp_path, monkeypatch, error):
    def lenient(effect: AwaitNeeds, reader):
        try:
            reader.get(task, "a")
        except Exception:
            return Begin(())
        return Finish()

    def fail_once(batch, name):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(Batch, "read", fail_once)
    with open_engine(tmp_path, [task], handlers=[Reaction(lenient)]) as engine:
        engine.send(task, "parent", Begin(("a",)))
        assert engine.wait(task, "parent", lambda it: not it.needs, timeout=60).done == 1


def test_a_badly_defined_reaction_is_refused(tmp_path):
    async def slow(effect: AwaitNeeds, reader):
        pass

    def timed(effect: Timer, reader):
        pass

    def handler(effect: AwaitNeeds, attempt):
        pass

    for make, problem in [
        (lambda: Reaction(slow), "must be pure"),
        (lambda: Reaction(timed), "the engine runs itself"),
        (lambda: Reaction(raises, retry=3), "must be a Retry"),
        (lambda: Machine("m", Task, decide_task, evolve_task, max_rounds=0), "max_rounds"),
    ]:
        with pytest.raises(DefinitionError, match=problem):
            make()
    for handlers, problem in [
        ([await_needs], "give it as Reaction"),
        ([awaiting, handler], "both serve AwaitNeeds"),
        ([awaiting, Reaction(raises)], "both serve AwaitNeeds"),
    ]:
        with pytest.raises(DefinitionError, match=problem):
            open_engine(tmp_path, [task], handlers=handlers).__enter__()


def test_an_effect_that_a_handler_served_goes_to_a_reaction_with_its_key(location):
    with open_engine(location, [task]) as engine:
        engine.send_all([Send(task, "a", Finish()), Send(task, "parent", Begin(("a",)))])
        key = engine.pending_effects()[0].idempotency_key
    with open_engine(location, [task], handlers=[awaiting]) as engine:
        assert next(engine.subscribe(2)).cause == f"effect:{key}"


@pytest.mark.parametrize("whole", [False, True])
def test_a_cycle_of_reactions_is_parked(location, whole):
    machine, reaction = chaser(15, whole)
    with open_engine(location, [machine], handlers=[reaction]) as engine:
        engine.send_all([Send(machine, "a", Serve(0, "b")), Send(machine, "b", Serve(0, "a"))])
        it = halted(engine)
        assert it.parked
        assert it.error.startswith("a cycle of sends or reactions")
        assert 15 <= engine.state(machine, it.key).hits <= 18


@pytest.mark.parametrize("whole", [False, True])
def test_a_reaction_that_follows_outside_commands_is_no_cycle(location, whole):
    machine, reaction = chaser(3, whole)
    with open_engine(location, [machine], handlers=[reaction]) as engine:
        engine.send(machine, "follower", Serve(0, "leader"))
        for n in range(2, 14):
            engine.send(machine, "leader", NoteHit())
            engine.wait(machine, "follower", lambda it, n=n: it.hits == n, timeout=60)


# Requests.


def credit_first_open(reader: Reader):
    for key in "ab":
        if not reader.state(account, key).closed:
            return [Send(account, key, Credit("1")), Send(account, key, SetClosed())]
    raise Refused("full")


def test_a_request_sends_what_it_chose_and_a_repeat_chooses_nothing(front, location):
    async def scenario():
        async with front.open(location, [task, account]) as engine:

            async def ask(id):
                answer = engine.read_and_send(task, "t", credit_first_open, command_id=id)
                return await front.call(answer)

            first, again = await ask("x"), await ask("x")
            assert (first.duplicate, again.duplicate, again.events) == (False, True, ())
            assert await front.call(engine.get(account, "b")) is None
            await ask(None)
            with pytest.raises(Refused, match="full"):
                await ask("y")
            assert {it.credits for it in engine.states(account).values()} == {("1",)}

    front.run(scenario)


def test_requests_with_one_id_in_one_batch_are_decided_once(location):
    async def scenario():
        async with durafold.open_engine(location, [task]) as engine:
            ask = functools.partial(engine.read_and_send, task, "t", command_id="x")
            async with trio.open_nursery() as nursery:
                for _ in range(5):
                    nursery.start_soon(ask, lambda reader: Finish())
            assert (await engine.get(task, "t")).done == 1

    trio.run(scenario)


def test_a_repeated_request_gets_its_first_receipt_after_a_restart(location):
    def choose(reader):
        own = [Send(task, reader.key, it) for it in (Begin(("x",)), Finish())]
        return [own[0], Send(account, "a", Credit("1")), own[1]]

    with open_engine(location, [task, account]) as engine:
        first = engine.read_and_send(task, "t", choose, command_id="x")
        assert (first.events, first.state) == ((Begun(("x",)), Finished()), Task(done=1))
        engine.read_and_send(task, "t", lambda reader: Finish())
        assert engine.read_and_send(task, "t", lambda reader: None).version == 3
    with open_engine(location, [task, account]) as engine:
        again = engine.read_and_send(task, "t", choose, command_id="x")
        assert (again.events, again.state, again.version) == (first.events, first.state, 2)
        assert again.duplicate
        assert engine.state(account, "a").credits == ("1",)


@pytest.mark.parametrize("whole", [False, True])
def test_racing_requests_never_commit_on_a_read_that_has_changed(location, whole):
    """Each writes an instance that no other does, so only their reads can make them conflict."""

    def take_a_seat(reader):
        if whole:
            taken = len(reader.states(task))
        else:
            taken = sum(
                reader.get(task, f"{n}.{m}") is not None for n in range(3) for m in range(4)
            )
        time.sleep(0.002)
        return Finish() if taken < 5 else None

    def race(n):
        with open_engine(location, [task], lock_timeout=60) as engine:
            ready.wait()
            for m in range(4):
                engine.read_and_send(task, f"{n}.{m}", take_a_seat)

    ready = threading.Barrier(3)
    threads = [threading.Thread(target=race, args=(n,)) for n in range(3)]
    with open_engine(location, [task]) as engine:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(engine.states(task)) == 5


def test_a_mistaken_request_gets_a_clear_error(tmp_path):
    async def slow(reader):
        pass

    kept = []
    with open_engine(tmp_path, [task]) as engine:
        for function, kind, problem in [
            (slow, UsageError, "a plain function"),
            (lambda reader: 1 / 0, MachineFault, "ZeroDivisionError"),
            (lambda reader: reader.get(account, "a"), UsageError, "not one of the machines"),
            (lambda reader: [Finish()], UsageError, "expected a Send"),
            (lambda reader: engine.send(task, "a", Finish()), UsageError, "may not use the engine"),
            (lambda reader: engine.get(task, "a"), UsageError, "may not use the engine"),
        ]:
            with pytest.raises(kind, match=problem):
                engine.read_and_send(task, "t", function)
        engine.read_and_send(task, "t", kept.append)
        with pytest.raises(UsageError, match="only within the call"):
            kept[0].get(task, "a")


def test_a_stranded_instance_is_not_read_as_absent(location):
    def failing(state, event: Changed):
        raise ValueError

    broken = Machine("account", Account, decide_account, failing)
    with open_engine(location, [account]) as engine:
        engine.send(account, "a", Credit("0"))
    with open_engine(location, [task, broken]) as engine:
        with pytest.raises(Stranded):
            engine.read_and_send(task, "t", lambda reader: reader.get(broken, "a") or Finish())
        with pytest.raises(Stranded):
            engine.read_and_send(broken, "a", lambda reader: None)
