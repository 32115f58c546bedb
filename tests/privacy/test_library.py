"""Secrets go to handlers, sessions, boxes and PostgreSQL. They arrive, and show nowhere else."""

import json
import subprocess

import pytest

from durafold import Error, Handler, Refused, Retry, box, cleanup, session
from durafold.blocking import open_engine
from tests.privacy import looking
from tests.privacy.canaries import all_that_shows
from tests.privacy.looking import said
from tests.privacy.modes import open_to_others
from tests.support import postgres
from tests.support.machines import Finish, Want, Work, task
from tests.support.programs import eventually

ONCE = Retry(attempts=1)


def raised(call, *arguments, **options):
    with pytest.raises(Error) as caught:
        call(*arguments, **options)
    return all_that_shows(caught.value)


def leaks(canaries, shown, data, machines, *options):
    """Beside the canary `tracer`, which is a key in the log, and must be found all over."""
    options = ("--data-dir", data, *options)
    whole = looking.views(data.parent, *options)
    whole["why"] = json.dumps(list(looking.explanations(*options).values()))
    whole |= looking.folded(data, machines, *options[2:])
    assert [name for name, it in whole.items() if "tracer" not in canaries.found(it)] == []
    assert open_to_others(data) == {}
    found = canaries.leaks({**shown, **whole, "metrics": said("metrics", *options)})
    return {name: rest for name, routes in found.items() if (rest := routes - {"tracer"})}


def test_the_text_of_a_handlers_exception_goes_only_to_the_logger(tmp_path, canaries, caplog):
    c, data = canaries, tmp_path / "data"
    chained = RuntimeError()
    chained.__cause__ = ValueError(c["cause"])
    chained.add_note(c["note"])
    errors = {
        "plain": ValueError(c["text"]),
        "chained": chained,
        "group": ExceptionGroup(c["group"], [KeyError(c["member"])]),
        "file": FileNotFoundError(2, c["strerror"], c["file name"]),
        "program": subprocess.CalledProcessError(1, ["app", c["argv"]]),
        "refusal": Refused("no", c["refusal"]),
    }
    raised_routes = set(c)

    def work(effect: Work, attempt):
        if effect.name == "result":
            return c["result"]
        if effect.name == "success":
            return Finish("success")
        raise errors[effect.name]

    with open_engine(data, [task], handlers=[Handler(work, retry=ONCE)]) as engine:
        for name in (*errors, "result", "success"):
            engine.send(task, c["tracer"], Want(name))
        eventually(lambda: [it.parked for it in engine.pending_effects()] == [True] * 7)
        shown = {"pending": repr(engine.pending_effects())}
    assert c.found(caplog.text) == raised_routes | {"tracer"}
    shown["doctor"] = said("doctor", "--data-dir", data, status=1)
    assert leaks(c, shown, data, [task], "--app", "tests.support.machines:task") == {}


def test_secrets_of_sessions_and_of_leased_processes(tmp_path, canaries, caplog):
    c, data, shown = canaries, tmp_path / "data", {}
    script = "echo ready; while read line; do echo $0 $KEY $line; done"

    def opened(engine, name, argv):
        env = {"KEY": c["session env"]}
        provider = session.SubprocessProvider(argv, env=env, runtime_root=tmp_path)
        return session.Session(engine, name, provider)

    with open_engine(data, session.MACHINES, handlers=session.HANDLERS) as engine:
        it = opened(engine, c["tracer"], ["/bin/sh", "-c", script, c["session argument"]])
        it.open("target")
        assert c.found(it.execute(c["request"])) == {"session argument", "session env", "request"}
        assert open_to_others(tmp_path) == {}
        it.close(save_to=tmp_path / "results.json")
        it.open("another")
        for name, argv in {
            "unsplit": [f"app {c['session argument']}"],
            "exits": ["/bin/sh", "-c", "exit 1", c["session argument"]],
        }.items():
            shown[name] = raised(opened(engine, name, argv).open, "target")
        shown["status"] = repr(it.status())
        it.close()
        argv, env = ["/bin/sh", "-c", "echo $0 $KEY", c["leased argument"]], {"KEY": c["lease env"]}
        with cleanup.spawn(engine, "scope", "a", argv, env=env, stdout=subprocess.PIPE) as process:
            assert c.found(process.stdout.read()) == {"leased argument", "lease env"}
        shown["spawn"] = raised(cleanup.spawn, engine, "scope", "b", [" ".join(argv)], env=env)
        cleanup.make_directory(engine, c["tracer"], "kept", tmp_path / "kept", outlive=True)
    assert open_to_others(tmp_path) == {}
    assert leaks(c, shown | {"logger": caplog.text}, data, session.MACHINES) == {}


def test_secrets_of_boxes(tmp_path, canaries, sim, gossip, monkeypatch, caplog):
    c, data, shown = canaries, tmp_path / "data", {}
    key, here = f"boat_{c['boat key']}", ("--data-dir", data)
    caplog.set_level("DEBUG", "durafold")
    monkeypatch.setenv("BOAT_API_KEY", key)
    monkeypatch.setenv("BOAT_BASE_URL", sim.base_url)
    monkeypatch.setenv("KEY", c["inherited"])
    link = json.loads(said("box", "ensure", c["tracer"], "--json", *here))["desktop_url"]
    c["desktop link"] = link.rpartition("=")[2]
    command = f"KEY={c['box env']} echo {c['box command']}"
    said("box", "exec", c["tracer"], f"echo {c['box command']}", *here)
    sim.fail("exec", "internal_error", message=f"can't run {command} for {key}")
    shown["exec"] = said("box", "exec", c["tracer"], command, *here, status=1)
    sent = "".join(f"{it.headers} {it.body}" for it in sim.calls())
    assert c.found(sent) - {"tracer"} == {"boat key", "box env", "box command"}
    for how in ("refuse", "garble", "accept"):
        boat = box.Boat(key, f"http://{gossip.address}/{how}")
        with open_engine(data, box.MACHINES, handlers=box.handlers(boat, retry=ONCE)) as engine:
            shown[how] = raised(box.Boxes(engine, boat).ensure, how) + repr(boat)
    assert gossip.heard.count(key) >= 3
    for url in (f"http://u:{c['boat url']}@{gossip.address}", f"{sim.base_url}?{c['boat url']}"):
        shown[f"url {len(shown)}"] = raised(box.Boat, key, url)
    shown["swapped"] = raised(box.Boat, sim.base_url, key)
    shown["line break"] = raised(box.Boat, f"{key}\nx", sim.base_url)
    shown["stop"] = said("box", "stop", c["tracer"], *here)  # `top` shows only the last events.
    shown |= {"list": said("box", "list", "--json", *here), "logger": caplog.text}
    assert leaks(c, shown, data, box.MACHINES) == {}


@pytest.mark.parametrize("route", ["url", "parameter", "PGPASSWORD"])
def test_a_password_of_postgresql(tmp_path, canaries, monkeypatch, caplog, route):
    place = postgres.Place(postgres.shared())
    canaries["right"] = postgres.PASSWORD
    bare = place.url.replace(f":{postgres.PASSWORD}@", "@")

    def location(password):
        if route == "PGPASSWORD":
            monkeypatch.setenv("PGPASSWORD", password)
            return bare
        if route == "parameter":
            return f"{bare}&password={password}"
        return place.url.replace(postgres.PASSWORD, password)

    wrong = location(canaries["wrong"])
    shown = {
        "raised": raised(lambda: open_engine(wrong, [task]).__enter__()),
        "printed": said("tail", "--data-dir", wrong, status=1),
    }
    assert all("password authentication failed" in it for it in shown.values())
    options = ("--data-dir", location(postgres.PASSWORD), "--app", "tests.support.machines:task")
    shown["send"] = said("send", "task", canaries["tracer"], "Want", "--create", *options)
    shown["why"] = said("why", canaries["tracer"], *options)
    shown |= looking.views(tmp_path, *options)
    shown |= {verb: said(verb, *options) for verb in ("doctor", "metrics", "verify", "compact")}
    assert canaries["tracer"] in shown["export"]
    shown |= {"base": said("export", *options), "logger": caplog.text}
    assert set().union(*canaries.leaks(shown).values()) == {"tracer"}
