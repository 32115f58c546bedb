"""Runs in the guest, and carries out what the test sends down a console: a line of JSON each."""

import json
import subprocess
import sys
import tty
from pathlib import Path

from durafold import Error
from durafold.supervisor.control.client import Client


def shell(command):
    done = subprocess.run(command, shell=True, capture_output=True, stdin=subprocess.DEVNULL)
    return [done.returncode, *(it.decode(errors="replace") for it in (done.stdout, done.stderr))]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def status(data_dir):
    """Starting the command for each look would take seconds here."""
    try:
        return Client(data_dir).ask_once("status", timeout=5)
    except Error:
        return None


def main():
    with open(sys.argv[1], "rb") as requests, open(sys.argv[1], "wb") as answers:
        tty.setraw(requests)
        answers.write(b'"booted"\n')
        answers.flush()
        for line in requests:
            name, *arguments = json.loads(line)
            answer = {"shell": shell, "write": write, "status": status}[name](*arguments)
            answers.write(json.dumps(answer).encode() + b"\n")
            answers.flush()


if __name__ == "__main__":
    main()
