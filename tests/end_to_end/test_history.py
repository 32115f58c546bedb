import json

from durafold import Send, cleanup
from durafold.blocking import open_engine
from tests.end_to_end.project import SLEEP, kill, until


def test_the_supervisor_keeps_its_history_within_the_limit_and_forgets_no_child(project):
    def history_bytes():
        try:
            return sum(path.stat().st_size for path in project.data.glob("log/*.log"))
        except FileNotFoundError:
            return float("inf")

    project.apply('history_limit = "1MiB"', web={"command": SLEEP})
    before = project.row("web", state="running")
    bulky = tuple(cleanup.Resource("table", f"{number:0900}") for number in range(100))
    lease = [
        Send(cleanup.machine, "s", it) for it in (cleanup.Hold("a", bulky), cleanup.Disown("a"))
    ]
    with open_engine(project.data, [cleanup.machine]) as engine:
        for _ in range(30):  # About 3 MB of events, much sooner than restarts would make them.
            engine.send_all(lease)
    until(lambda: history_bytes() <= 1 << 20, "a compaction")
    assert not (project.data / "log/00000001.log").exists()

    kill(old_owner := project.owner)
    until(lambda: project.owner not in (None, old_owner), "a new owner")
    after = project.apply()["web"]
    assert (after["pid"], after["generation"]) == (before["pid"], 1)
    assert json.loads(project.run("replay", "--json").stdout)["process"]["web"]["generation"] == 1
