"""New code meets runs that old code began."""

import pytest

from durafold import Attempt, Stranded
from durafold.blocking import open_engine
from durafold.flows import Run, flow, step
from tests.flows.playing import Ping, Play, do
from tests.support.invoking import invoke
from tests.support.programs import eventually


@flow(name="order", receives=[Ping])
async def old(run: Run) -> str:
    await do("a")
    await run.receive(Ping, timeout=3600)
    return await do("b")


@flow(name="order", receives=[Ping])
async def careless(run: Run) -> str:
    await do("screen")
    await do("a")
    await run.receive(Ping, timeout=3600)
    return await do("b")


@flow(name="order", receives=[Ping])
async def careful(run: Run) -> str:
    if run.changed("screening"):
        await do("screen")
    await do("a")
    await run.receive(Ping, timeout=60)
    return await do("c" if run.changed("screening") else "b")


def begin(engine, flow, key):
    engine.send(flow, key, flow.start())
    engine.wait(flow, key, lambda state: state.waits[0].kind == "receive", timeout=60)


def finish(engine, flow, key):
    engine.send(flow, key, Ping())
    return engine.wait(flow, key, lambda state: state.done, timeout=60).result


@pytest.fixture
def begun(location):
    with open_engine(location, [old], handlers=[do]) as engine:
        begin(engine, old, "waiting")
        begin(engine, old, "finished")
        finish(engine, old, "finished")
    return location


def test_code_that_does_not_fit_strands_only_that_run_until_code_that_fits_comes(begun):
    with open_engine(begun, [careless], handlers=[do]) as engine:
        with pytest.raises(Stranded, match=r"step do at test_changing.py:\d+ with other arg"):
            engine.send(careless, "waiting", Ping())
        assert engine.get(careless, "finished").result == "B"
        begin(engine, careless, "new")
        assert finish(engine, careless, "new") == "B"
    with open_engine(begun, [careful], handlers=[do]) as engine:
        assert finish(engine, careful, "waiting") == "B"
        begin(engine, careful, "newer")
        assert finish(engine, careful, "newer") == "C"


def test_an_old_worker_reports_no_error_for_a_run_that_new_code_has_moved_on(tmp_path, caplog):
    with (
        open_engine(tmp_path, [old], handlers=[do]),
        open_engine(tmp_path, [careful], handlers=[do]) as new,
    ):
        begin(new, careful, "ahead")
        eventually(lambda: "order 'ahead' is left to the newer code" in caplog.text)
    assert not [it for it in caplog.records if it.exc_info or it.levelname == "ERROR"]


def test_verify_names_the_run_that_new_code_would_strand(begun):
    place = ("--data-dir", begun)
    invoke("verify", *place, "--app", f"{__name__}:careful")
    said = str(invoke("verify", *place, "--app", f"{__name__}:careless", status=1))
    assert "waiting" in said and "does not fit" in said and "finished" not in said


def test_a_change_can_be_made_plain_once_the_old_runs_are_gone():
    assert Play(careful).end("screen", "a").pending_for(careless)
    with pytest.raises(Stranded):
        Play(old).end("a").pending_for(careless)


async def returns_early(run: Run) -> None:
    await do("a")


async def asks_for_the_time(run: Run) -> None:
    await do("a")
    try:
        run.now()
    except BaseException:
        await run.receive(Ping)


async def sleeps(run: Run) -> None:
    await do("a")
    await run.sleep(1)


async def does_more(run: Run) -> None:
    await run.all([do("a"), do("b")])


async def takes_more(run: Run, size: int) -> None: ...


@step(name="do")
def counts(attempt: Attempt, what: str) -> int: ...


async def has_another_type(run: Run) -> None:
    await counts("a")


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (returns_early, "returns, where the run came to a wait for Ping"),
        (asks_for_the_time, "calls run.now"),
        (sleeps, r"comes to a sleep at test_changing.py:\d+, where the run came to a wait"),
        (does_more, "where the run waited"),
        (takes_more, "can't read its arguments"),
        (has_another_type, "can't read the result of do"),
    ],
)
def test_a_misfit_says_how_the_code_differs(function, problem):
    with pytest.raises(Stranded, match=problem):
        Play(old).end("a").pending_for(flow(function, name="order", receives=[Ping]))


def test_an_added_parameter_with_a_default_fits():
    @step(name="do")
    def do_more(attempt: Attempt, what: str, loudly: bool = False) -> str: ...

    @flow(name="order")
    async def new(run: Run, size: int = 1) -> None:
        await do_more("a")

    assert len(Play(old).pending_for(new)) == 1


def test_the_revision_follows_the_flow_and_not_its_steps():
    def made(greeting, name):
        @step
        def greet(attempt: Attempt, name: str) -> str:
            return greeting + name

        @flow
        async def greeting_flow(run: Run) -> None:
            await greet(name)

        return greeting_flow

    first, other_step, other_flow = made("hi", "a"), made("ho", "a"), made("hi", "b")
    assert first._revision == other_step._revision != other_flow._revision
    assert first._fingerprint == other_flow._fingerprint
