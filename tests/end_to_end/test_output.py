import os
import resource
import shutil

from tests.end_to_end.project import SLEEP, await_file, kill, until


def test_raw_logs_are_the_bytes_of_all_generations_in_order(project):
    command = r"n=$(cat n 2>/dev/null); echo $((n+1)) > n; printf '\377%s' $n; echo e$n >&2; exit 1"
    backoff = {"delay": "1ms", "max_delay": "1ms", "attempts": 12, "reset_after": "1h"}
    project.up(web={"command": command, "backoff": backoff})
    project.row("web", state="failed")
    kill(project.owner, project.guardian)
    numbers = [b"", *(b"%d" % n for n in range(1, 12))]
    stdout = project.run("logs", "web", "--raw", text=False).stdout
    assert stdout == b"".join(b"\xff" + n for n in numbers)
    stderr = project.run("logs", "web", "--raw", "--stream", "stderr", text=False).stdout
    assert stderr == b"".join(b"e%s\n" % n for n in numbers)


def test_a_flood_and_a_reopened_stdout_lose_no_byte(project):
    (project.folder / "noise").write_bytes(noise := os.urandom(1 << 20))
    command = "for i in 1 2 3 4 5 6 7 8; do cat noise; done; echo end > /dev/stdout"
    project.up(flood={"command": command, "restart": "never"})
    project.row("flood", state="exited")
    assert project.output("flood") == noise * 8 + b"end\n"


def test_logs_labels_each_process_and_lets_no_escape_through(project):
    project.up(
        a={
            "command": r"printf '\033]0;title\007\033[31mred\033[0m\tx\r\n\377'",
            "restart": "never",
        },
        long={"command": "echo oops >&2", "restart": "never"},
    )
    project.row("a", state="exited")
    project.row("long", state="exited")
    lines = sorted(project.run("logs", "--no-timestamps").stdout.splitlines())
    assert lines == ["a    | \\x1b]0;title\\x07red\tx", "a    | \\xff", "long | oops"]
    assert "Did you mean 'long'?" in project.run("logs", "lung", status=1).stderr
    assert "no process named" in project.run("logs", "../..", status=1).stderr


def test_logs_follows_across_generations_shows_a_prompt_and_ends_with_its_reader(project):
    project.up(web={"command": "echo pid $$; printf 'prompt> '; exec sleep 600"})
    with project.begin("logs", "web", "-f") as follower:
        for _ in range(2):
            assert follower.stdout.readline() == f"pid {project.row('web')['pid']}\n"
            assert follower.stdout.readline() == "prompt> \n"
            project.client.ask("restart", name="web")
        follower.stdout.close()
        assert follower.wait(30) == 0 and follower.stderr.read() == ""


def test_output_is_dropped_while_the_disk_refuses_it_and_then_captured_again(project):
    command = f"{await_file('cue')}; seq 5000; {await_file('more')}; echo more; exec sleep 600"
    project.up(web={"command": command})
    before = resource.prlimit(project.guardian, resource.RLIMIT_FSIZE)
    resource.prlimit(project.guardian, resource.RLIMIT_FSIZE, (1000, before[1]))
    project.cue()
    written = "".join(f"{n}\n" for n in range(1, 5001))
    project.row("web", output_dropped=len(written) - 1000)
    resource.prlimit(project.guardian, resource.RLIMIT_FSIZE, before)
    project.cue("more")
    until(lambda: project.output("web").decode() == written[:1000] + "more\n", "more output")
    gap = f"[durafold: {len(written) - 1000:,} bytes of stdout are missing from generation 1]"
    assert project.run("logs", "web").stdout.endswith(f"{gap}\nmore\n")


def test_output_that_is_deleted_to_free_space_is_captured_anew(project):
    command = "echo one; until [ -e cue ]; do sleep 0.02; done; echo two; exec sleep 600"
    project.up(web={"command": command}, idle={"command": SLEEP})
    until(lambda: project.output("web"))
    shutil.rmtree(project.data / "output")
    project.cue()
    until(lambda: project.run("logs", "web", "--raw").stdout == "two\n")
    gap = "[durafold: 4 bytes of stdout are missing from generation 1]"
    assert project.run("logs", "web").stdout == f"{gap}\ntwo\n"
