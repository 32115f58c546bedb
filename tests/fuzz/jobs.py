"""Jobs on files, and action files, in a workspace that has links to a folder beside it."""

import json
import os
import shutil
from pathlib import Path

import msgspec

from durafold import Refused, jobs
from durafold.blocking import open_engine
from durafold.supervisor.job import actions
from durafold.supervisor.job import job as vocabulary
from durafold.supervisor.job.config import JobsConfig
from durafold.supervisor.job.scopes import Scopes
from tests.fuzz.target import JSON_WORDS, target

SCOPE = {"server": "s", "workspace": "w"}
WORDS = [*JSON_WORDS, *b"/ . .. ../ out/ link d/ f .durafold- * \\u001b secret".split()]


def furnish():
    """The root of the workspaces."""
    for top in ("root", "outside"):
        shutil.rmtree(top, ignore_errors=True)
    os.makedirs("root/s/w/d")
    os.mkdir("outside")
    Path("root/s/w/d/f").write_text("ours")
    Path("outside/secret").write_text("not for jobs")
    os.symlink("../../../outside", "root/s/w/out")
    os.symlink("../../../outside/secret", "root/s/w/link")
    return os.path.abspath("root")


def files():
    """Symlinks are not followed."""
    paths = (
        Path(at, it) for top in ("root", "outside") for at, _, names in os.walk(top) for it in names
    )
    kept = (it for it in paths if not it.is_symlink() and it.name != ".durafold-key")
    return {str(it): it.read_bytes() for it in kept}


def _job(capability, path, **fields):
    job = {"id": "j", "scope": SCOPE, "capability": capability, "target": path, **fields}
    return json.dumps(job).encode()


@target(
    [
        _job("files.write", "d/./new/g", data="/w==", executable=True),
        _job("config.write", "d/f", content="é", expected_checksum="sha256:" + "0" * 64),
        *(_job("files.write", path, content="a") for path in ("link", "out/secret")),
        *(_job("files.read", path, max_bytes=99) for path in ("d/f", "link", "out/secret")),
        *(
            _job("files.list", it, recursive=True, filter="[d-s]*", after="a")
            for it in (".", "out")
        ),
    ],
    WORDS,
)
def job():
    """It changes its target or nothing, and neither sees nor names anything outside its scope."""

    def run(fields):
        job = vocabulary.parse(fields)
        vocabulary.check(job, vocabulary.CAPABILITIES)
        assert vocabulary.parse(msgspec.to_builtins(job)) == job
        # Before it runs, so that not even a bug lets it out of the scratch folder.
        place = Scopes(root, {}).place(job.scope, job.target)
        path = os.path.normpath(os.path.join("root", place.path))
        assert f"{path}/".startswith(f"root/{job.scope.server}/{job.scope.workspace}/")
        return job, path, host.run(job)

    def check(data):
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError):
            return
        expected = dict(before)
        try:
            job, path, result = run(fields)
        except Refused as refusal:
            assert refusal.code != "file_error" and root not in str(refusal)
        else:
            if job.capability.endswith(".write"):
                expected[path] = job.data or (job.content or "").encode()
            elif job.capability == "files.read":
                assert result.content.encode() == before[path]
            assert {it.path for it in result.entries or ()} <= {"d", "d/f", "link", "out"}
        assert files() == expected
        if expected != before:
            furnish()

    root, before = furnish(), files()
    with open_engine("data", jobs.MACHINES, handlers=jobs.HANDLERS) as engine:
        host = jobs.Jobs(engine, root)
        yield check


def _action(program, value="b"):
    fields = {"executable_key": program, "arguments": ["a", "é"], "environment": {"A": value}}
    return json.dumps({"version": 1, **fields}).encode()


@target([*map(_action, ("./d/f", "link", "out/secret")), _action("d/f", "\0")], WORDS)
def action_file():
    """It is refused, or names a program in its workspace, with the arguments that it has."""
    scopes, scope = Scopes(furnish(), {}), jobs.Scope(**SCOPE)

    def check(data):
        Path("root/s/w/run.json").write_bytes(data)
        try:
            spec = actions.load(JobsConfig(), scopes, scope, scopes.place(scope, "run.json")).spec
        except Refused as refusal:
            assert refusal.code and scopes.root not in str(refusal)
            return
        written = json.loads(data)
        assert spec.argv[0] in (f"{scopes.root}/s/w/{it}" for it in ("d/f", "run.json"))
        assert spec.argv[1:] == written.get("arguments", [])
        assert spec.env == written.get("environment", {})
        assert all(b"\0" not in os.fsencode(it) for it in (*spec.argv, *spec.env.values()))

    yield check
