"""Follows a page as a reader would: from top to bottom, in one folder and one shell.

| Block                              | The reader                                             |
| ---------------------------------- | ------------------------------------------------------ |
| any whose first line is `# NAME.x` | saves it under that name                               |
| toml                               | saves it, by default as durafold.toml, and loads it    |
| python, sh                         | runs it, and compares a `text` block that follows      |
| console                            | runs each `$` line, and compares the lines that follow |

scenarios.py has what a page leaves to its reader, and the blocks that need more than this.
"""

import contextlib
import http.server
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from durafold.supervisor.config import loading
from tests.end_to_end.project import PATIENCE, kill_all_in
from tests.support.ports import free_port

LANGUAGES = ("python", "sh", "console", "toml")
_TIMES = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}|\d{10}\.\d+"
_FIXED_PORT = re.compile(r"(?:127\.0\.0\.1[: ]|--port |--listen )(\d{4})\b")
_URL_HOST = re.compile(r"\b(?:https?|postgresql|s3)://(?:[^/@\s]*@)?([\w.-]+)")


class _Keeping(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, body))
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_PUT = do_CONNECT = do_POST

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def receiver(status=204):
    """A server on loopback with a `url`. It answers with its `status`, and keeps the `requests`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Keeping) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.status, server.requests = status, []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Reader(contextlib.ExitStack):
    """On leaving, it ends all that runs in its folder."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.stand_ins = {}
        """Words of the page, and what takes their place here."""
        self.varying = [_TIMES]
        """Patterns for what differs from run to run."""
        self.sink = self.enter_context(receiver())
        self._outside = self.enter_context(receiver(502))
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            # Whatever is meant for another host ends up here, and fails the page.
            "BOAT_BASE_URL": self._outside.url,
            **dict.fromkeys(("http_proxy", "https_proxy"), self._outside.url),
            "no_proxy": "127.0.0.1,localhost",
        }

    def __exit__(self, *error):
        kill_all_in(self.folder)
        return super().__exit__(*error)

    def follow(self, block):
        assert block.language in LANGUAGES, f"{block} needs a scenario"
        name = block.file or {"toml": "durafold.toml", "python": "example.py"}.get(block.language)
        if name:
            self.save(name, block.text)
        if block.language == "toml":
            loading.load(str(self.folder / name))
        elif block.language == "python":
            self.run(f"python3 {name}", block.output)
        elif block.language == "console":
            for command, output in commands(block):
                self.run(command, output or None)
        elif not name:
            self.run(block.text, block.output)

    def save(self, name, text):
        (self.folder / name).write_text(self._here(text))

    def run(self, script, output=None, status=0):
        """What it prints, on both streams. The variables that it exports stay set."""
        with tempfile.TemporaryFile("w+") as said, tempfile.NamedTemporaryFile() as variables:
            whole = f"{self._here(script)}\nenv -0 > {variables.name}"
            ended = subprocess.run(
                ["bash", "-e", "-o", "pipefail", "-c", whole],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                timeout=5 * PATIENCE,
            )
            said.seek(0)
            printed, exported = said.read(), os.fsdecode(variables.read()).split("\0")[:-1]
        self.environment.update(it.split("=", 1) for it in exported)
        assert self._outside.requests == [], "an example tried to reach another host"
        assert ended.returncode == status, f"{script}\n{printed}"
        if output is not None:
            self.compare(output, printed)
        return printed

    def run_until(self, script, output):
        """For a command that only looks, at something that is on its way."""
        deadline = time.monotonic() + PATIENCE
        while self._steady(printed := self.run(script)) != self._steady(self._here(output)):
            if time.monotonic() > deadline:
                self.compare(output, printed)

    def compare(self, shown, printed):
        assert self._steady(printed) == self._steady(self._here(shown)), f"it printed:\n{printed}"

    def _steady(self, text):
        """Columns are as wide as what varies, so the spaces between them don't count."""
        return re.sub(r"(?<=\S) +| +(?=…)", " ", re.sub("|".join(self.varying), "…", text))

    def _here(self, text):
        assert "/sys/fs/" not in text or any("/sys/fs/" in it for it in self.stand_ins)
        for port in _FIXED_PORT.findall(text):
            self.stand_ins.setdefault(port, str(free_port()))
        for words, stand_in in self.stand_ins.items():
            text = re.sub(rf"(?<!\w){re.escape(words)}(?!\w)", stand_in, text)
        assert set(_URL_HOST.findall(text)) <= {"127.0.0.1", "localhost"}, "it needs a stand-in"
        assert not re.search(r"\bsudo\b|pip install", text), "it would change this machine"
        return text


def commands(block):
    """Each command of a console block, with its output."""
    assert block.text.startswith("$ ")
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE)
