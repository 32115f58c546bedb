"""Forks a child that runs its command if, and only if, its start receipt is on disk.

The receipt is the commit point. Whenever the guardian dies, its successor either finds a receipt
and adopts that child, or finds none and knows that the fork will run nothing.
"""

import contextlib
import os
import resource
import signal
import time
from typing import Any, NoReturn

from durafold.os import files, surroundings, workspace
from durafold.os.processes import programs, tree
from durafold.os.processes.identity import Identity, read_stat
from durafold.supervisor import layout
from durafold.supervisor.guardian import limits

_CANNOT_RUN = 127
_NOT_EXECUTED = "its command can't be executed"


def fork(request: dict[str, Any], realm: str, epoch: int) -> tuple[dict[str, Any], int]:
    """The start receipt, and a pipe that ends once the child has executed or failed to."""
    folder = layout.child_folder(request["generation"])
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        gate, opener = os.pipe()
        always.callback(os.close, gate)
        always.callback(os.close, opener)
        outcome, reporter = os.pipe()
        on_failure.callback(os.close, outcome)
        always.callback(os.close, reporter)
        # The size of the table, which is above every open descriptor. The limit may be a billion,
        # and without close_range(2) each number up to it would be closed in turn.
        slots = int(surroundings.status_field("self", "FDSize"))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        always.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        pid = os.fork()
        if pid == 0:
            _become_child(request, folder, gate, reporter, slots)
        stat = read_stat(pid)
        receipt = {
            "child": Identity(realm, pid, stat.start_ticks if stat else 0),
            "at": time.time(),
            "epoch": epoch,
            "guardian": os.getpid(),
            "output": request["output"],
        }
        files.write_json(f"{folder}/{layout.STARTED}", receipt)
        on_failure.pop_all()
    return receipt, outcome


def _become_child(
    request: dict[str, Any], folder: str, gate: int, reporter: int, slots: int
) -> NoReturn:
    try:
        # First of all, since the guardian's lock and socket must end with the guardian.
        low, high = sorted((gate, reporter))
        os.closerange(3, low)
        os.closerange(low + 1, high)
        os.closerange(high + 1, slots)
        os.setsid()
        os.read(gate, 1)  # Ends when the guardian closes it, or dies.
        receipt = files.read_json(f"{folder}/{layout.STARTED}")
        if receipt and receipt["child"][1] == os.getpid():
            tree.mark_self(Identity(*receipt["child"]))
            _execute(request, folder)
    finally:
        os._exit(_CANNOT_RUN)


def _execute(request: dict[str, Any], folder: str) -> None:
    data_dir = os.open(".", os.O_PATH)
    problem, subject = "its output can't be captured", folder
    try:
        streams, user = request.get("streams", folder), request.get("user")
        for target, stream in enumerate(layout.STREAMS, 1):
            # As a reader of its own output, the child gets no SIGPIPE whoever else dies.
            os.dup2(os.open(f"{streams}/{stream}" if streams else os.devnull, os.O_RDWR), target)
        pipes = [1, 2] if streams else []
        if request.get("endless_stdin"):
            problem, subject = "its input can't be opened", "/proc/self/fd"
            _open_endless_stdin()
            pipes.append(0)
        if group := request.get("cgroup"):
            problem, subject = "its cgroup can't be joined", group
            os.write(os.open(f"{group}/cgroup.procs", os.O_WRONLY), b"0")
        problem, subject = "its limits can't be set", "setrlimit"
        set_limits_and_umask(request)
        with contextlib.ExitStack() as held:
            entering = problem, subject = "its working folder can't be entered", request["cwd"]
            if root := request.get("root"):  # As ourselves: the folders above may be ours alone.
                below = os.path.relpath(request["cwd"], root)
                scope = held.enter_context(workspace.folder(root, below))
            if user:
                problem, subject = "its user can't be taken on", user["uid"]
                become_user(user, pipes)
            problem, subject = entering
            os.chdir(scope if root else request["cwd"])
        problem, subject = _NOT_EXECUTED, programs.shown(request["argv"][0])
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if root:
            _execute_below(request["cwd"], request["argv"], request["env"])
        os.execvpe(request["argv"][0], request["argv"], request["env"])
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it has an illegal character"
        if request.get("root") and isinstance(error, OSError):
            reason = workspace.meaning(error)[1]
        elif isinstance(error, FileNotFoundError) and problem == _NOT_EXECUTED:
            reason = lacks_interpreter(request["argv"][0]) or reason
        # The subject goes only to the output: the receipt's text ends up in the event log.
        line = f"durafold: {problem}: {subject}: {reason}\n"
        os.write(2, line.encode(errors="backslashreplace"))
        os.seteuid(os.getresuid()[2])
        os.fchdir(data_dir)
        files.write_json(f"{folder}/{layout.FAILED}", f"{problem}: {reason}")


def lacks_interpreter(program: str) -> str | None:
    """Why Linux says "No such file" of a script that exists. None if it is no such script."""
    if os.sep not in program:
        return None
    with contextlib.suppress(OSError), open(program, "rb") as script:
        if (line := script.readline(256)).startswith(b"#!"):
            if line.endswith(b"\r\n"):
                return "its #! line ends with CR LF: save it with Unix line ends"
            return "the interpreter in its #! line does not exist"
    return None


def set_limits_and_umask(request: dict[str, Any]) -> None:
    """Before the user is taken on, since only root can raise a hard limit."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    surroundings.impose({"nofile": (request["open_files"], hard), **request.get("limits", {})})
    limits.require(request.get("own_limits", {}))
    if (umask := request.get("own_umask", request.get("umask"))) is not None:
        os.umask(umask)


def _open_endless_stdin() -> None:
    """A pipe whose only writer is its reader. Watchers such as esbuild's exit when input ends."""
    reader, _ = os.pipe()  # Both ends are closed by the exec.
    os.dup2(os.open(f"/proc/self/fd/{reader}", os.O_RDWR), 0)


def _execute_below(cwd: str, argv: list[str], env: dict[str, str]) -> NoReturn:
    program = workspace.pin(".", inside := os.path.relpath(argv[0], cwd))
    with contextlib.suppress(FileNotFoundError):
        os.execve(program, argv, env)
    # It is a script. Scripts find their neighbours through $0, so it needs its own path.
    os.execve(argv[0] if os.access(cwd, os.X_OK) else f"./{inside}", argv, env)


def become_user(user: dict[str, Any], pipes: list[int]) -> None:
    for descriptor in pipes:  # Or it could not open /dev/stdout.
        os.fchown(descriptor, user["uid"], user["gid"])
    os.setgroups(user["groups"])
    os.setgid(user["gid"])
    # The saved id lets a failure be written down. A successful exec drops it for good.
    os.setresuid(user["uid"], user["uid"], os.geteuid())
