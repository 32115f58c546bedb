"""What parks an effect besides its retry policy, what is said of it, and how it is resumed."""

import asyncio
import dataclasses
import functools
import json
import logging
import textwrap

import msgspec
import pytest
import trio

from durafold import AttemptFailed, Handler, Retry, Send, blocking
from durafold.core import limits
from durafold.testing.disk import Drive
from tests.support.fronts import front, location
from tests.support.hosts import simulated
from tests.support.invoking import invoke
from tests.support.machines import Arm, Finish, Want, Work, alarm, is_done, journal, task, write

__all__ = ["front", "location"]


def errors(caplog):
    return [it.getMessage() for it in caplog.records if it.levelno >= logging.ERROR]


UNSTORABLE = {
    "too large": (Finish("secret" * 200_000), "LimitExceeded"),
    "another type": (Finish(("secret",)), "UnstorableEvent"),
    "a large commit": ([Send(journal, "k", write(*["secret" * 170_000] * 17))], "LimitExceeded"),
    "another machine's": (write("secret"), "UsageError"),
    "no command": ("secret", "the handler returned a str, not a command"),
    "a list of commands": ([Finish("secret")], "the handler returned a list with a Finish"),
    "decide raises": ([Send(alarm, "k", Arm("secret"))], "MachineFault (machine_fault) at machi"),
}


@pytest.mark.parametrize("kind", UNSTORABLE)
async def test_a_result_that_can_never_be_stored_parks_its_effect_after_one_call(
    autojump_clock, caplog, kind
):
    drive, (result, reason), calls = Drive(), UNSTORABLE[kind], []

    async def work(effect: Work, attempt):
        calls.append(attempt)
        return Finish() if calls[1:] else result

    async with simulated(drive, [task, journal, alarm], [work]) as engine:
        await engine.send(task, "k", Want())
        await trio.sleep(100)
        (pending,) = engine.pending_effects()
        assert (len(calls), pending.parked) == (1, True) and reason in pending.error
        assert len(errors(caplog)) == 1
        await engine.retry()
        await engine.wait(task, "k", is_done, timeout=1)
    assert not any(b"secret" in file.data for _, file in drive.files())


def test_an_oversized_result_parks_on_each_front_end_and_store(front, location, caplog):
    calls = []

    def work(effect: Work, attempt):
        calls.append(attempt)
        return Finish("x" * limits.EVENT_BYTES)

    async def scenario():
        async with front.open(location, [task], handlers=[work]) as engine:
            await front.call(engine.send(task, "k", Want()))
            await front.until(lambda: errors(caplog))
            assert [it.parked for it in engine.pending_effects()] == [True]

    front.run(scenario)
    assert len(calls) == 1


async def test_an_interruptible_handler_is_run_again_after_a_fault_of_the_machine(autojump_clock):
    async def watch(effect: Work, attempt):
        return Finish() if attempt.number > 1 else UNSTORABLE["decide raises"][0]

    async with simulated(Drive(), [task, alarm], [Handler(watch, interruptible=True)]) as engine:
        await engine.send(task, "k", Want())
        await engine.wait(task, "k", is_done, timeout=1)


@pytest.mark.parametrize("on_failure", [None, lambda effect, error: Want()])
async def test_parking_logs_one_error_and_a_failure_that_is_retried_none(
    autojump_clock, caplog, on_failure
):
    async def work(effect: Work, attempt):
        assert errors(caplog) == []
        raise AttemptFailed("503\nforged line")

    handler = Handler(work, retry=Retry(attempts=3), on_failure=on_failure)
    async with simulated(Drive(), [task], [handler]) as engine:
        await engine.send(task, "k", Want())
        await trio.sleep(100)
    assert errors(caplog) == [
        "Work for task 'k' is parked, and runs again only after `durafold retry` or "
        "engine.retry(): '503\\nforged line'"
    ]


async def hopeless(effect: Work, attempt):
    raise AttemptFailed("down", park=True)


def park_many(location, keys):
    handler = Handler(hopeless, trio=True)
    with blocking.open_engine(location, [task], handlers=[handler]) as engine:
        for start in range(0, len(keys), 1000):
            engine.send_all([Send(task, key, Want()) for key in keys[start : start + 1000]])
        next(engine.subscribe(2 * len(keys) - 1))


_FRONTS_AND_STORES = [
    ("trio", "folder"),
    ("blocking", "postgresql"),
    *(pytest.param(it, "folder", marks=pytest.mark.soak) for it in ("asyncio", "blocking")),
    *(pytest.param(it, "postgresql", marks=pytest.mark.soak) for it in ("trio", "asyncio")),
]


@pytest.mark.thorough
@pytest.mark.parametrize(("front", "location"), _FRONTS_AND_STORES, indirect=True)
def test_retry_resumes_more_effects_than_fit_in_a_commit(front, location, caplog):
    caplog.set_level(logging.CRITICAL, "durafold")
    keys, cause = [f"{it:\N{SNOWMAN}>1024}" for it in range(8000)], "c" * 1024
    assert len(keys) * (1024 + len(cause) + 100) > limits.COMMIT_BYTES
    park_many(location, keys)

    async def scenario():
        async with front.open(location, [task]) as engine:
            resumed = await front.call(engine.retry(cause=cause))
            assert sorted(it.key for it in resumed if it.parked) == sorted(keys)
            assert not any(it.parked for it in engine.pending_effects())

    front.run(scenario)


@pytest.mark.thorough
def test_the_command_resumes_each_of_many_effects_once_though_they_park_again(tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "durafold")
    keys = [str(it) for it in range(2500)]
    park_many(tmp_path, keys)
    with blocking.open_engine(tmp_path, [task], handlers=[Handler(hopeless, trio=True)]):
        answer = invoke("retry", "--json", "--data-dir", tmp_path).json
    assert sorted(it["key"] for it in answer["resumed"]) == sorted(keys)


@dataclasses.dataclass
class Frozen:
    value: int

    __slots__ = ()


def in_the_standard_library(effect: Work, attempt):
    json.loads("<html>")  # here


def in_an_installed_package(effect: Work, attempt):
    msgspec.structs.fields(object())  # here


def in_generated_code(effect: Work, attempt):
    Frozen(1)  # here


def in_the_engine(effect: Work, attempt, engine):
    engine.send(journal, "k", write("unloaded"))  # here


def helper():
    json.loads("<html>")  # here


def in_a_helper(effect: Work, attempt):
    helper()


def in_a_task_group(effect: Work, attempt):
    async def main():
        async with asyncio.TaskGroup() as group:  # here
            group.create_task(asyncio.to_thread(json.loads, "<html>"))

    asyncio.run(main())


def with_a_cause_that_was_never_raised(effect: Work, attempt):
    raise ValueError from KeyError()  # here


@pytest.mark.parametrize(
    "function",
    [
        in_the_standard_library,
        in_an_installed_package,
        in_generated_code,
        in_the_engine,
        in_a_helper,
        functools.partial(in_a_task_group),
        with_a_cause_that_was_never_raised,
    ],
)
def test_a_stored_failure_names_the_innermost_line_of_the_users_own(tmp_path, function):
    handler = Handler(function, retry=Retry(attempts=1))
    with blocking.open_engine(tmp_path, [task], handlers=[handler]) as engine:
        engine.send(task, "k", Want())
        error = next(engine.subscribe(1)).event.error
    file, line = error.rpartition(" at ")[2].split(":")
    assert file == "test_parking.py"
    with open(__file__) as source:
        assert source.readlines()[int(line) - 1].endswith("# here\n")


def test_an_application_that_is_installed_among_its_libraries_is_still_the_users_own(
    tmp_path, monkeypatch
):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "some_library.py").write_text("def call():\n    raise OSError\n")
    source = """\
        import some_library
        from tests.support.machines import Work
        def work(effect: Work, attempt):
            some_library.call()
    """
    (installed / "some_application.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(installed)
    from some_application import work

    with blocking.open_engine(tmp_path / "data", [task], handlers=[work]) as engine:
        engine.send(task, "k", Want())
        assert next(engine.subscribe(1)).event.error == "OSError at some_application.py:4"
