"""Alerts of a real supervisor, to a webhook on loopback and to commands."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from durafold.supervisor.config.plan import Settings
from durafold.supervisor.owner import machines
from tests.end_to_end.deploying import Site
from tests.end_to_end.project import SLEEP, alive, await_file, kill, until
from tests.supervisor.alert.webhook import serving
from tests.supervisor.instance import site as instances

pytestmark = pytest.mark.thorough

QUICK = {"delay": "10ms", "max_delay": "200ms", "reset_after": "3s"}
SECRETS = (
    "path-s3cret",
    "header-s3cret",
    "env-s3cret",
    "file-s3cret",
    "argument-s3cret",
    "own-s3cret",
)


@pytest.fixture
def webhook():
    with serving() as server:
        yield server


def names(message):
    return [it["name"] for it in message["incidents"]]


def test_a_storm_is_one_alert_that_survives_a_kill_and_is_followed_by_its_recovery(
    project, webhook, monkeypatch
):
    monkeypatch.setenv("HOOK", webhook.url)
    (project.folder / "app.env").write_text("FROM_FILE=file-s3cret\nTOKEN=header-s3cret\n")
    (project.folder / "ops.env").write_text("OWN=own-s3cret\n")
    crash = 'echo "<!channel> ``` $FROM_ENV $FROM_FILE $HOOK $1"; cat ops.env; exit 3'.replace(
        "`", r"\`"
    )
    line = f"[ -e mended ] && exec sleep 600; {crash}"
    webhook.status = None
    project.apply(
        'env_file = "app.env"\n'
        '[alert.ops]\nwebhook = "${HOOK}"\nenv_file = "ops.env"\n'
        'headers = { Authorization = "Bearer ${TOKEN}", X-Own = "${OWN}" }\n'
        'timeout = "5m"\n',
        web={
            "command": ["sh", "-c", line, "sh", "--password=argument-s3cret"],
            "env": {"FROM_ENV": "env-s3cret"},
            "replicas": 3,
            "backoff": QUICK,
        },
    )
    [lost] = webhook.got("crash_loop", "firing", answered=None)
    project.cue("mended")
    webhook.status = 200
    kill(project.owner)

    [recovery] = webhook.got("crash_loop", "resolved")
    (_, first, _), (headers, alert, _), (_, last, _) = webhook.calls
    assert (first, alert, last) == (lost, lost, recovery)
    assert (headers["Idempotency-Key"], headers["Authorization"]) == (
        alert["id"],
        "Bearer header-s3cret",
    )
    assert names(alert) == names(recovery) == ["web"] and recovery["id"] != alert["id"]
    assert recovery["incidents"][0]["id"] == alert["incidents"][0]["id"]
    assert "web is in a crash loop: it exited with code 3\n```\nprocess web#" in alert["text"]
    assert "&lt;!channel&gt; ''' ${FROM_ENV} ${FROM_FILE} ${HOOK} --password=***" in alert["text"]
    assert "short runs in a row" in alert["why"] and "<!channel> ```" in alert["why"]
    assert "web has recovered" in recovery["text"] and "is running as pid" in recovery["why"]

    shown = json.dumps([alert, recovery]) + project.run("tail", "-n", "9999", "--json").stdout
    shown += (project.data / "run" / "diagnostics.txt").read_text()
    assert [it for it in SECRETS if it in shown] == []


def test_a_webhook_that_is_down_is_shown_and_retried_and_holds_up_nothing_else(project, webhook):
    webhook.status = 503
    note = 'echo "$DURAFOLD_ALERT_STATUS $DURAFOLD_ALERT_KIND $DURAFOLD_ALERT_NAMES" >> told'
    project.apply(
        f'[alert.ops]\nwebhook = "{webhook.url}"\non = ["task"]\n'
        f"[alert.mail]\ncommand = '''cat >> texts; {note}'''\n",
        backup={"command": "echo '$(touch spliced)'; test -e mended", "task": True},
    )
    assert project.lines("told", 1) == ["firing task backup"]
    texts = (project.folder / "texts").read_text()
    assert "the task backup has failed: it exited with code 1" in texts
    assert "$(touch spliced)" in texts and not (project.folder / "spliced").exists()

    webhook.got("task", "firing", count=2, answered=503)
    complaint = "the webhook answered with status 503"
    said = project.run("status").stdout + project.run("why", "ops").stdout
    assert f"warning: alert ops has 1 message that it can't deliver: {complaint}" in said
    assert "alert ops is firing for backup; it has 1 message to send, and Deliver has had" in said
    assert "s3cret" not in said
    assert project.run("alert", status=1).stdout.splitlines() == [
        "mail: the test message was delivered",
        f"ops: {complaint}",
    ]

    project.cue("mended")
    project.client.ask("start", name="backup")
    assert project.lines("told", 3)[1:] == ["test test mail", "resolved task backup"]
    project.run("down")
    project.assert_nothing_runs()
    assert project.client.status()["alerts"][1]["undelivered"] == 2

    webhook.status = 200
    project.apply()
    webhook.got("task", "resolved")
    assert [it["status"] for _, it, code in webhook.calls if code == 200] == ["firing", "resolved"]


def test_a_command_is_cut_off_and_never_leaked_and_is_run_even_if_why_fails(project):
    hang = "sleep 600 & echo $! $DURAFOLD_ALERT_ID >> pids; wait"
    project.apply(
        f'[alert.slow]\ncommand = "{hang.replace("pids", "slow")}"\ntimeout = "1s"\n'
        f'[alert.stuck]\ncommand = "cat > text; [ -e mended ] && exit; {hang}"\ntimeout = "5m"\n',
        once={"command": f"{await_file('cue')}; exit 4", "restart": "never", "task": False},
    )
    shutil.rmtree(Path(project.client.status()["runtime"]["path"]) / "durafold_projections")
    project.cue()
    pid, _ = project.lines("pids", 1)[0].split()
    [text] = (project.folder / "text").read_text().splitlines()
    assert text.endswith("once is down for good: it exited with code 4")

    (first, id), (_, same_id) = (it.split() for it in project.lines("slow", 2)[:2])
    assert id == same_id and not alive(int(first))
    assert project.client.status()["alerts"][0]["error"] == "the command did not end in 1 s"

    project.cue("mended")
    kill(project.owner, project.guardian)
    project.apply("# No alert.", idle={"command": SLEEP})
    until(lambda: not alive(int(pid)), "the command to be ended")
    assert project.client.status()["alerts"] == []
    assert (project.data / "specs" / "alerts.json").read_text() == "{}"
    with contextlib.chdir(project.data):  # Or no later owner could compact the log.
        assert "alert" in [it.name for it in machines.needed(Settings())]


def test_a_failed_deploy_and_a_failed_scheduled_run_are_told_and_so_is_what_mends_them(
    project, webhook
):
    site = Site(project)
    check = "test -e good || { echo the disk is on fire; exit 7; }"
    project.apply(
        f'[alert.ops]\nwebhook = "{webhook.url}"\n[alert.terse]\nwebhook = "{webhook.url}"\n'
        'output = false\non = "deploy"\n',
        worker={
            "command": f"test -e broken && {{ {check}; }}; exec sleep 600",
            "policy": "companion",
            "ready": {"command": "test ! -e broken", "interval": "100ms"},
        },
        sweep={"command": check, "schedule": "0 0 1 1 *"},
    )
    site.refusal(site.deploy, "v1", "broken")
    project.client.ask("start", name="sweep")
    alerts = {it["alert"]: it for it in webhook.got("deploy", "firing", count=2)}
    assert "the deploy of v1 has failed: worker exited with code 7" in alerts["terse"]["text"]
    assert "release v1 failed to deploy" in alerts["terse"]["why"]
    assert "next commit" not in alerts["terse"]["why"]
    assert ["on fire" in alerts[name]["why"] for name in ("ops", "terse")] == [True, False]
    [task] = webhook.got("task", "firing")
    assert names(task) == ["sweep"] and "on fire" in task["why"]

    project.cue("good")
    site.deploy("v2", "good")
    project.client.ask("start", name="sweep")
    assert "the task sweep has succeeded" in webhook.got("task", "resolved")[0]["text"]
    recovery, _ = webhook.got("deploy", "resolved", count=2)
    assert "v2 has been deployed since" in recovery["text"] and "v2 is active" in recovery["why"]
    assert len(webhook.calls) == 6


@pytest.mark.soak
def test_what_fails_just_before_down_goes_out_and_a_silent_webhook_does_not_keep_it_up(
    project, webhook
):
    webhook.status = None
    project.apply(
        f'[alert.silent]\nwebhook = "{webhook.url}"\ntimeout = "10m"\n'
        '[alert.mail]\ncommand = "cat > told"\n',
        once={"command": "exit 4", "task": True},
    )
    project.row("once", state="exited")
    project.run("down")
    project.assert_nothing_runs()
    assert "the task once has failed" in (project.folder / "told").read_text()
    assert "alert silent has 1 message to send after the next `up`" in project.run("status").stdout


@pytest.mark.soak
def test_replication_that_fails_is_told_and_so_is_its_recovery(project, webhook, tmp_path):
    instances.require_litestream()
    (tmp_path / "disk").mkdir()
    (store := tmp_path / "store").symlink_to(tmp_path / "disk")
    with instances.isolated():
        site = instances.Site(project.folder, top=f'[alert.ops]\nwebhook = "{webhook.url}"')
        host = site.add(replica=str(store))
    host.write("one")
    (tmp_path / "disk").rename(tmp_path / "away")
    host.write("two")
    [alert] = webhook.got("replication", "firing")
    assert names(alert) == [host.name] and "its replica may lack writes" in alert["why"]
    (tmp_path / "away").rename(tmp_path / "disk")
    assert "is replicated again" in webhook.got("replication", "resolved")[0]["text"]
    assert len(webhook.calls) == 2


@pytest.mark.soak
def test_a_secret_in_a_hook_s_command_is_masked_in_what_the_hook_prints(project, webhook):
    site = Site(project)
    project.apply(
        f'[alert.ops]\nwebhook = "{webhook.url}"\n',
        worker={
            "command": SLEEP,
            "per_release": True,
            "activate": ["sh", "-c", 'echo "refused $2"; exit 1', "sh", "--token", "hook-s3cret"],
            "stop": {"quiet": "true"},
        },
    )
    site.refusal(site.deploy, "v1")
    assert "refused ***" in webhook.got("deploy", "firing")[0]["why"]
