"""A provider that runs a program in a private folder, and exchanges lines of text with it."""

import contextlib
import math
import os
import select
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO

from durafold import Error, UsageError
from durafold.kits.session.provider import Run
from durafold.os.arguments import Path, encode_command
from durafold.os.json_lines import LineReader
from durafold.toolkit import check_seconds

MOST_LINE_BYTES = 16 << 20
_STDERR_TAIL_BYTES = 1000
_POLL_MILLISECONDS = 20
_PIPE_BYTES = 1 << 20
"""The most that a pipe holds, by Linux's default limit."""


class ClientFailed(Error):
    """The program exited, fell silent or broke the protocol. Quotes the end of its stderr."""

    code = "client_failed"


class _Broken(Exception):
    pass


class _Tail:
    """The end of what comes through a pipe. A thread reads it, so the writer is never held up."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe, self._kept, self._lock = pipe, b"", threading.Lock()
        os.set_blocking(pipe.fileno(), False)
        threading.Thread(target=self._follow, name="durafold stderr", daemon=True).start()

    def text(self) -> str:
        self._read()
        return self._kept.decode(errors="replace").strip()

    def _follow(self) -> None:
        """Until the last writer has ended, which the run's lease sees to."""
        poll = select.poll()
        poll.register(self._pipe, select.POLLIN)
        while poll.poll() and self._read():
            pass
        with self._lock:
            self._pipe.close()

    def _read(self) -> bool:
        """False at the end of the pipe."""
        with self._lock:
            try:
                chunk = b"" if self._pipe.closed else os.read(self._pipe.fileno(), _PIPE_BYTES)
            except BlockingIOError:
                return True
            self._kept = (self._kept + chunk)[-_STDERR_TAIL_BYTES:]
            return bool(chunk)


class Program:
    """The client: a process, and this end of its pipes."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout and process.stderr
        self.problem = ""
        """Once it is set, a late reply could be taken for the next request's."""
        self._process, self._stderr = process, _Tail(process.stderr)
        self._input, self._output = process.stdin, process.stdout
        self._reader = LineReader()
        os.set_blocking(self._input.fileno(), False)

    def exchange(self, run: Run, request: bytes, deadline: float, lateness: str) -> str:
        """Write and read together, or a program that answers early would deadlock us."""
        poll, unsent, line = select.poll(), memoryview(request), self._reader.next_line()
        poll.register(self._output, select.POLLIN)
        if unsent:
            poll.register(self._input, select.POLLOUT)
        while unsent or line is None:
            if run.cancelled:
                raise _Broken("was interrupted")
            if time.monotonic() > deadline:
                raise _Broken(lateness)
            for descriptor, _ in poll.poll(_POLL_MILLISECONDS):
                if descriptor == self._output.fileno():
                    self._receive()
                    line = line or self._reader.next_line()
                elif not (unsent := unsent[self._send(unsent) :]):
                    poll.unregister(self._input)
        return line[:-1].decode(errors="replace")

    def require_silence(self) -> None:
        """A line that is there before a request would be taken for its reply."""
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        if poll.poll(0):
            self._receive()
        if b"\n" in self._reader.unread:
            raise _Broken("wrote a line that no request had asked for")

    def _send(self, data: memoryview) -> int:
        try:
            return os.write(self._input.fileno(), data)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            raise self._gone("closed its input") from None

    def _receive(self) -> None:
        if not (chunk := os.read(self._output.fileno(), 1 << 16)):
            raise self._gone("closed its output")
        self._reader.feed(chunk)
        if len(self._reader.unread) > MOST_LINE_BYTES:
            raise _Broken(f"wrote a line of more than {MOST_LINE_BYTES:,} bytes")

    def _gone(self, otherwise: str) -> _Broken:
        try:
            code = self._process.wait(0.5)
        except subprocess.TimeoutExpired:
            return _Broken(otherwise)
        return _Broken(f"exited with status {code}" if code >= 0 else f"died of signal {-code}")

    def explain(self, problem: str) -> ClientFailed:
        tail = self._stderr.text()
        return ClientFailed(f"the program {problem}" + (f". It said: {tail}" if tail else ""))

    def close(self, seconds: float) -> None:
        """End its input and give it time to exit. Its lease sees to whatever is left."""
        if self._input.closed:
            return
        self._input.close()
        deadline, poll = time.monotonic() + seconds, select.poll()
        poll.register(self._output, select.POLLIN)
        while self._process.poll() is None and time.monotonic() < deadline:
            if poll.poll(_POLL_MILLISECONDS) and not os.read(self._output.fileno(), 1 << 16):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(max(deadline - time.monotonic(), 0))
        self._output.close()


class SubprocessProvider:
    """Runs `argv` with the target as its last argument. A request is a line, and so is a reply.

    The program starts in its runtime folder, which is also its `TMPDIR`, and writes its outputs
    to `DURAFOLD_DOCUMENTS`. It is started once it has printed the line `ready`; None skips that.

    The runtime folder has mode 0700, and is made under `runtime_root`, by default the temporary
    folder. `documents_root` defaults to `runtime_root`. `env` replaces the inherited environment,
    and `DURAFOLD_RUN_ID` is the run's id. A target that starts with `-` fails the start, unless
    `argv` ends with `--`. Only the last 1,000 bytes of stderr are kept, for `ClientFailed` to
    quote.
    """

    def __init__(
        self,
        argv: Sequence[Path],
        *,
        env: Mapping[str, str] | None = None,
        ready: str | None = "ready",
        runtime_root: Path | None = None,
        documents_root: Path | None = None,
        start_timeout: float = 30.0,
        execute_timeout: float = 60.0,
        exit_timeout: float = 2.0,
    ) -> None:
        encode_command(argv, env or {})
        if not (ready is None or (isinstance(ready, str) and "\n" not in ready)):
            raise UsageError(f"ready must be one line of text or None, not {ready!r}")
        # The program runs in another folder, where a relative path would mean something else.
        self._argv = [
            os.path.abspath(word)
            if isinstance(word, os.PathLike) or (index == 0 and "/" in os.fsdecode(word))
            else word
            for index, word in enumerate(argv)
        ]
        self._env = None if env is None else dict(env)
        self._ready = ready
        self._runtime_root = _root("runtime_root", runtime_root or tempfile.gettempdir())
        self._documents_root = _root("documents_root", documents_root or self._runtime_root)
        self._start_timeout = check_seconds("start_timeout", start_timeout)
        self._execute_timeout = check_seconds("execute_timeout", execute_timeout)
        self._exit_timeout = check_seconds("exit_timeout", exit_timeout)
        if math.isinf(exit_timeout):
            raise UsageError("exit_timeout must be finite, or the program could prevent a close")

    def start(self, run: Run) -> Program:
        if run.target.startswith("-") and self._argv[-1] != "--":
            raise UsageError(
                "the program would take a target that starts with '-' for an option: "
                "pass a path object, or end argv with '--'"
            )
        runtime = run.make_directory(f"{self._runtime_root}/durafold-run-{run.id}")
        documents = run.make_directory(
            f"{self._documents_root}/durafold-documents-{run.id}", documents=True
        )
        env = {
            **(os.environ if self._env is None else self._env),
            "PWD": runtime,
            "TMPDIR": runtime,
            "DURAFOLD_RUN_ID": run.id,
            "DURAFOLD_DOCUMENTS": documents,
        }
        pipe, argv = subprocess.PIPE, [*self._argv, run.target]
        program = Program(
            run.spawn(argv, cwd=runtime, env=env, stdin=pipe, stdout=pipe, stderr=pipe)
        )
        deadline = time.monotonic() + self._start_timeout
        lateness = f"did not print {self._ready!r} within {self._start_timeout:g} s"
        try:
            while self._ready is not None:
                if program.exchange(run, b"", deadline, lateness) == self._ready:
                    break
        except _Broken as broken:
            error = program.explain(f"was not ready: it {broken}")
            program.close(0)
            raise error from None
        return program

    def execute(self, run: Run, client: Program, request: str) -> str:
        if not isinstance(request, str) or "\n" in request:
            raise UsageError("a request to a subprocess must be one line of text")
        try:
            line = f"{request}\n".encode()
        except UnicodeEncodeError:
            raise UsageError("a request to a subprocess must be valid Unicode") from None
        if client.problem:
            raise ClientFailed(f"the program {client.problem} earlier: open its target again")
        try:
            client.require_silence()
            lateness = f"did not answer within {self._execute_timeout:g} s"
            return client.exchange(run, line, time.monotonic() + self._execute_timeout, lateness)
        except _Broken as broken:
            client.problem = str(broken)
        error = client.explain(client.problem)
        if not run.cancelled:
            run.observe(healthy=False)
        raise error

    def close(self, run: Run, client: Program | None) -> None:
        if client is not None:
            client.close(self._exit_timeout)


def _root(name: str, path: Path) -> str:
    if not (isinstance(path, (str, os.PathLike)) and os.path.isdir(path)):
        raise UsageError(f"{name} must be a folder that exists, not {path!r}")
    return os.path.abspath(path)
