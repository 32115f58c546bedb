"""A release's own services, which are activated by a hook once the old ones are quiet."""

import pytest

from tests.end_to_end.deploying import PROXY, WEB, Site
from tests.end_to_end.project import PATIENCE, alive, kill, until


@pytest.fixture
def site(project):
    return Site(project)


def leader(site, name, **keys):
    """A hook waits while NAME.HOOK.slow is in its folder, and fails if NAME.HOOK.fails is."""

    def hook(what):
        wait = f"while [ -e {name}.{what}.slow ]; do sleep 0.05; done"
        return f"{site.say(f'{what} {name}')}; {wait}; test ! -e {name}.{what}.fails"

    hooks = {"activate": hook("activate"), "stop": {"quiet": hook("quiet")}}
    return site.writer(name, per_release=True, **hooks, **keys)


def news(site):
    """What was written since the last look, but for the starts."""
    lines, seen = site.written(), getattr(site, "seen", 0)
    site.seen = len(lines)
    return [line for line in lines[seen:] if not line.startswith("start")]


def test_the_old_is_quieted_and_the_new_activated_before_traffic_moves_through_kills(project, site):
    project.apply(PROXY, web=WEB, lead=leader(site, "lead"))
    first = site.row("lead:initial", activation="active")["pid"]
    held = site.hold(".")
    assert news(site) == ["activate lead initial"]

    site.folder(".", "lead.quiet.slow")
    deploy = site.meanwhile(site.deploy, "v1", "lead.activate.slow")
    site.await_line("quiet lead initial")
    kill(project.owner)
    site.await_step("quieting")
    assert site.row("lead:v1")["activation"] == "inactive"
    (project.folder / "lead.quiet.slow").unlink()
    site.await_line("activate lead v1")
    kill(project.owner)
    site.await_step("activating")
    assert site.get()[0] == "initial"
    (project.folder / "v1/lead.activate.slow").unlink()
    assert deploy.result(PATIENCE)["changed"] and site.get()[0] == "v1"
    assert news(site) == ["quiet lead initial", "activate lead v1"]

    site.rollback()
    assert site.row("lead:initial", activation="active")["pid"] == first
    site.await_state("v1", "stopped")
    assert news(site) == ["quiet lead v1", "activate lead initial", "stop lead v1"]

    site.deploy("v2")
    news(site)
    kill(site.row("lead:v2")["pid"], first)
    site.row("lead:v2", generation=2, activation="active")
    site.row("lead:initial", generation=2, state="running", activation="inactive")
    assert [it for it in news(site) if "stop" not in it] == ["activate lead v2"]

    project.client.ask("scale", name="lead", replicas=2)
    site.row("lead:v2#1", activation="active")
    site.let_go(".")
    held.result(PATIENCE)


@pytest.mark.thorough
def test_a_restart_fails_with_the_activation_and_spares_the_other_replicas(project, site):
    project.apply(one=leader(site, "one"), many=leader(site, "many", replicas=2))
    site.deploy("v1")
    assert project.client.ask("restart", name="one")["activation"] == "active"
    rows = project.client.ask("restart", name="many")["processes"]
    assert [it["activation"] for it in rows] == ["active", "active"]

    site.folder("v1", "one.activate.fails", "many.activate.fails")
    assert "was not activated: exit code 1" in str(project.refusal("restart", name="one"))
    assert "failed its activate hook" in str(project.refusal("restart", name="many"))
    assert site.row("many:v1#1", activation="active")["pid"] == rows[1]["pid"]


def test_a_hook_that_fails_or_times_out_leaves_the_old_services_active(project, site):
    processes = {"web": WEB, "one": leader(site, "one"), "two": leader(site, "two")}
    project.configure(PROXY, **processes)
    project.run("deploy", str(site.folder("v1")))
    pids = site.pids()
    assert sorted(news(site)) == ["activate one v1", "activate two v1"]

    def assert_undone(id):
        assert {site.rows()[f"{it}:v1"]["activation"] for it in ("one", "two")} == {"active"}
        site.await_state(id, "failed")
        assert site.pids() == pids and site.get()[0] == "v1"

    refusal = site.refusal(site.deploy, "v2", "two.activate.fails")
    assert "v1 is still active: two failed its activate hook (exit code 1)" in str(refusal)
    assert_undone("v2")
    lines = news(site)
    again = min(lines.index(f"activate {it} v1") for it in ("one", "two"))
    assert {"quiet one v2", "quiet two v2", "stop two v2"} <= {*lines[:again]}

    project.configure(PROXY, **processes | {"two": leader(site, "two", activate_timeout="0.2s")})
    assert "no result within 0.2 s" in str(site.refusal(site.deploy, "v3", "two.activate.slow"))
    assert_undone("v3")

    project.configure(PROXY, **processes)
    site.folder("v1", "one.quiet.fails")
    assert "one of v1 failed its quiet hook" in str(site.refusal(site.deploy, "v4"))
    assert_undone("v4")
    assert not [it for it in news(site) if it.startswith("activate") and it.endswith("v4")]

    (project.folder / "v1/one.quiet.fails").unlink()
    site.deploy("v5", "one.quiet.fails")
    stubborn = site.row("one:v5")["pid"]
    assert site.rollback("v1")["changed"] and not alive(stubborn), "a rollback gets through"

    project.run("down")
    project.apply()
    until(lambda: [it["activation"] for it in site.rows().values()].count("active") == 2)
