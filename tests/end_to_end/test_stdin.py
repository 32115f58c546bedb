"""A child's standard input, its prints, and the cost of its spawn."""

import os
import resource
import shutil
import subprocess
import sys
import time

import pytest

from tests.end_to_end.project import alive, kill, until

PROMPT = "if read answer; then exit 1; fi; readlink /proc/self/fd/0"


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def test_a_services_input_does_not_end_and_its_hooks_probes_and_tasks_are_not_kept_waiting(shared):
    reader = {
        "command": "echo reading; cat /dev/stdin; cat",
        "ready": {"command": f"{PROMPT} > probed"},
        "stop": {"drain": f"{PROMPT} > hooked"},
    }
    rows = shared.apply(reader=reader, asker={"command": f"{PROMPT} > asked", "task": True})
    assert shared.row("asker", state="exited")["exit_code"] == 0
    pid = rows["reader"]["pid"]
    assert shared.row("reader", ready=True)["pid"] == pid
    assert os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:")
    assert shared.client.ask("stop", name="reader")["last_exit"]["signal"] == "SIGTERM"
    assert [shared.lines(it) for it in ("probed", "hooked", "asked")] == [[os.devnull]] * 3


@pytest.mark.skipif(os.geteuid() != 0, reason="the kernel lets only root change its user")
def test_a_service_of_another_user_can_open_its_input_by_name(shared):
    command = "exec 3< /dev/stdin; echo opened; exec cat"
    shared.apply(opener={"command": command, "user": "nobody", "cwd": "/"})
    assert until(lambda: shared.output("opener")) == b"opened\n"


def test_a_python_childs_prints_appear_at_once_unless_it_is_told_otherwise(shared):
    code = "import sys, time; print(sys.stdout.write_through, file=sys.stderr); print('hi')"
    command = [sys.executable, "-c", f"{code}; time.sleep(600)"]
    shared.apply(
        prompt={"command": command}, thrifty={"command": command, "env": {"PYTHONUNBUFFERED": ""}}
    )
    until(lambda: shared.output("prompt") == b"hi\n")
    assert until(lambda: shared.output("thrifty", "stderr")).startswith(b"False")


WATCHERS = {
    "esbuild": ("in.js", "console.log('mark-{}')", "esbuild in.js --outfile=out --watch"),
    "tailwindcss": ("in.css", ".mark-{} {{ color: red }}", "tailwindcss -i in.css -o out --watch"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", WATCHERS)
def test_a_real_watcher_goes_on_building_whichever_part_of_durafold_is_killed(project, name):
    require(name)
    source, text, command = WATCHERS[name]
    built = project.folder / "out"

    def build(number):
        def is_built():
            # Written anew each time: a watcher misses what changes before it has begun to watch.
            (project.folder / "draft").write_text(text.format(number))
            (project.folder / "draft").rename(project.folder / source)
            time.sleep(0.5)
            return built.exists() and f"mark-{number}" in built.read_text()

        until(is_built, f"build {number}")
        assert alive(pid)

    (project.folder / source).write_text(text.format("first"))
    (project.folder / "Procfile").write_text(f"assets: {command}\n")
    project.run("up", "-d")
    pid = project.row("assets", state="running")["pid"]
    build(0)
    for number, roles in enumerate([["owner"], ["guardian"], ["owner", "guardian"]], 1):
        project.adopted("assets")
        kill(*(getattr(project, role) for role in roles))
        build(number)
    assert project.owner is None and project.guardian is None
    project.run("up", "-d")
    build(4)
    assert project.adopted("assets")["generation"] == 1
    project.run("down")
    project.assert_nothing_runs()


@pytest.mark.thorough
def test_a_spawn_closes_no_more_descriptors_under_a_high_limit_on_a_kernel_without_close_range(
    project,
):
    require("strace")
    if subprocess.run(["strace", "-o", os.devnull, "true"]).returncode:
        pytest.skip("the kernel does not allow tracing")
    hard = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 20_000)
    project.configure(one={"command": "ls /proc/self/fd > open; exec sleep 600"})
    trace = project.folder.parent / "trace"
    options = "-f --seccomp-bpf -qq -e trace=close,close_range -e inject=close_range:error=ENOSYS"
    with subprocess.Popen(
        ["strace", *options.split(), "-o", trace, *project.command, "up", "-d"],
        cwd=project.folder,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)),
    ):
        try:
            assert project.lines("open", 4) == ["0", "1", "2", "3"]  # The last is the listing's.
        finally:
            project.run("down")
    assert trace.read_text().count("EBADF") < 500 < hard
