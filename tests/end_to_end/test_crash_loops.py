"""`rollback_within`."""

import shutil

from tests.end_to_end.deploying import Site
from tests.end_to_end.project import kill, until


def test_a_fresh_release_in_a_crash_loop_is_rolled_back_once_and_only_to_one_that_runs(project):
    site = Site(project)
    worker = site.writer("worker", "companion", backoff={"delay": "10ms", "max_delay": "200ms"})
    project.apply('[releases]\nrollback_within = "1h"', worker=worker)

    def release(id):
        return next(it for it in site.status()["releases"] if it["id"] == id)

    def crash(id):
        site.folder(id, "worker.broken")
        kill(site.row(f"worker:{id}", state="running")["pid"])

    def obstacle(id):
        return until(lambda: (release(id)["crash_loop"] or {}).get("obstacle"), "the verdict")

    site.deploy("v1")
    assert site.deploy("v2")["release"]["watched_until"]
    site.await_state("v1", "stopped")
    site.folder("v1", "worker.slow")
    crash("v2")
    site.await_state("v1", "starting")
    kill(project.owner)
    (project.folder / "v1/worker.slow").unlink()
    site.await_state("v2", "failed")
    assert release("v2")["crash_loop"]["rolled_back_to"] == site.status()["active_release"] == "v1"
    told = "got into a crash loop (worker exited with code 7), and was rolled back to v1"
    assert told in project.run("status").stdout
    assert f"v2 {told}" in " ".join(project.run("why", "deploy").stdout.split())
    assert "v2, was in a crash loop" in str(site.refusal(site.rollback))

    crash("v1")
    until(lambda: site.row("worker:v1")["generation"] > 6, "a crash loop")
    assert site.status()["active_release"] == "v1" and not release("v1")["crash_loop"]

    site.deploy("v3")
    crash("v3")
    assert obstacle("v3") == "the release before, v1, was in a crash loop too"

    site.deploy("v4"), site.deploy("v5")
    site.await_state("v4", "stopped")
    site.folder("v4", "worker.broken")
    crash("v5")
    assert obstacle("v5") == "v4 did not come up: worker exited with code 7"

    site.deploy("v6"), site.deploy("v7")
    site.await_state("v6", "stopped")
    shutil.rmtree(project.folder / "v6")
    crash("v7")
    assert "there is no folder at" in obstacle("v7") and site.status()["active_release"] == "v7"
