"""The scene in which each part of durafold is killed, and the children don't notice."""

import json
import os
import sys
import time
from typing import Any

from durafold_projections.cli.demo.stage import Stage

# It keeps its own record of its starts and its last line, against which durafold's is checked.
_COUNTER = """\
import os, signal, time
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
with open("starts.txt", "a") as starts:
    print(os.getpid(), file=starts)
count = 0
while not stopping:
    count += 1
    print(count, flush=True)
    time.sleep(0.002)
with open("count.txt", "w") as last:
    print(count, file=last)
"""

_CONFIG = """\
[process.counter]
command = [{python}, "counter.py"]

[process.job]
command = "until [ -e finish ]; do sleep 0.05; done; exit 7"
restart = "never"

[process.sleeper]
command = ["sleep", "600"]
"""


def play(stage: Stage) -> None:
    (stage.folder / "counter.py").write_text(_COUNTER)
    python = json.dumps(sys.executable, ensure_ascii=False)
    (stage.folder / "durafold.toml").write_text(_CONFIG.format(python=python), "utf-8")
    stage.heading(f"Three programs run in {stage.folder}. One prints 1, 2, 3 and so on.")
    stage.run("up", "-d")
    first = stage.status()

    stage.heading("Kill the owner, which runs the state machines. Just then, the job exits.")
    stage.freeze(first["owner"])
    (stage.folder / "finish").touch()
    stage.until("the job's exit", lambda: not os.path.exists(f"/proc/{first['job']['pid']}"))
    now = _kill_and_await_successor(stage, first, "owner")
    stage.check(now["job"]["exit_code"] == 7, "the job's exit code, 7, is known all the same")
    _check_counter(stage, first, now)

    stage.heading("Kill the guardian, which is the children's parent and keeps their output.")
    now = _kill_and_await_successor(stage, now, "guardian")
    _check_counter(stage, first, now)

    stage.heading("Kill both at once, and the sleeper while nobody is watching.")
    stage.freeze(now["owner"], now["guardian"])
    stage.kill(now["owner"], now["guardian"], now["sleeper"]["pid"])
    stage.until("their death", stage.status, lambda s: not s["owner"] and not s["guardian"])
    stage.run("up", "-d")
    now = stage.until(
        "the sleeper",
        stage.status,
        lambda s: s["sleeper"]["generation"] > 1 and s["sleeper"]["pid"],
    )
    stage.check(now["sleeper"]["generation"] == 2, "the sleeper was restarted, as generation 2")
    _check_counter(stage, first, now)

    stage.heading("Stop, and compare durafold's record with the counter's own.")
    stage.run("down")
    starts = (stage.folder / "starts.txt").read_text().split()
    stage.check(starts == [str(first["counter"]["pid"])], "the counter was started exactly once")
    count = int((stage.folder / "count.txt").read_text())
    kept = stage.read("logs", "counter", "--raw")
    wanted = "".join(f"{number}\n" for number in range(1, count + 1))
    stage.check(kept == wanted, f"all of its {count:,} lines were kept, once each and in order")

    stage.heading("The log has the whole story. This is the supervisor's own part of it.")
    for line in stage.read("tail", "-n", "1000", "--json").splitlines():
        event = json.loads(line)
        if event["machine"] == "owner" and "pid" in event["data"]:
            stage.show(f"{event['seq']:3}  {event['type']:18} pid {event['data']['pid']}")


def _kill_and_await_successor(stage: Stage, before: dict[str, Any], role: str) -> dict[str, Any]:
    began = time.monotonic()
    stage.kill(before[role])
    now = stage.until(f"a new {role}", stage.status, lambda s: s[role] not in (None, before[role]))
    took = time.monotonic() - began
    stage.check(now[role] != before[role], f"a new {role}, pid {now[role]}, within {took:.1f} s")

    def adoptions() -> list[dict[str, Any]]:
        events = map(json.loads, stage.read("tail", "-n", "1000", "--json").splitlines())
        return [e for e in events if e["type"] == "ProcessSeenAgain" and e["key"] == "counter"]

    wanted = 1 if role == "owner" else 2
    stage.until("the counter's adoption", adoptions, lambda found: len(found) >= wanted)
    return stage.status()


def _check_counter(stage: Stage, first: dict[str, Any], now: dict[str, Any]) -> None:
    pid, row = first["counter"]["pid"], now["counter"]
    same = (row["state"], row["pid"], row["generation"]) == ("running", pid, 1)
    stage.check(same, f"the counter still runs, as pid {pid} and generation 1")
