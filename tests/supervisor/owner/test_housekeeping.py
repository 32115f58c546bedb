"""The sweep of the specs, on a real engine that runs no handlers."""

import contextlib

import pytest
import trio

from durafold import open_engine
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.owner import housekeeping
from durafold.supervisor.process import specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process

POLICY = v.Policy(restart="never")


@pytest.fixture
def swept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(housekeeping, "_SWEEP_PAUSE", 0.001)

    @contextlib.asynccontextmanager
    async def swept():
        async with open_engine(tmp_path, MACHINES) as engine, trio.open_nursery() as nursery:
            nursery.start_soon(housekeeping.sweep_specs, engine)
            yield engine
            nursery.cancel_scope.cancel()

    return swept


def store(word):
    return specs.store([specs.Spec([word], ".")])[0]


async def declare(engine, word):
    with specs.until_committed():
        digest = store(word)
        await engine.send(process, "web", v.Declare(digest, POLICY, "realm"))
    return digest


async def until_gone(digest):
    with trio.fail_after(10):
        while specs.load(digest):
            await trio.sleep(0.001)


async def test_a_spec_goes_once_it_has_left_the_config_and_its_run_has_ended(swept):
    async with swept() as engine:
        old, new = await declare(engine, "old"), await declare(engine, "new")
        housekeeping.drop_unused_specs(engine)
        assert specs.load(old)
        await engine.send(process, "web", v.NoteNotStarted(1, None))
        await engine.send(process, "web", v.NoteCleared(1))
        await until_gone(old)
        assert specs.load(new)


async def test_a_spec_is_kept_until_its_commit_and_goes_if_that_never_comes(swept):
    async with swept() as engine:
        with specs.until_committed():
            digest = store("secret")
            housekeeping.drop_unused_specs(engine)
            await declare(engine, "other")
            assert specs.load(digest)
        await until_gone(digest)


async def test_an_event_that_frees_no_spec_leads_to_no_sweep(swept, monkeypatch):
    async with open_engine(".", MACHINES) as engine:
        await declare(engine, "web")
    sweeps = []
    monkeypatch.setattr(specs, "keep_only", lambda digests: sweeps.append(digests) or True)
    async with swept() as engine:
        await engine.send(process, "web", v.NoteNotStarted(1, "no such program"))
        await engine.send(process, "web", v.NoteCleared(1))
        await trio.sleep(0.05)
        assert len(sweeps) == 1
