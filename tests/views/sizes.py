"""What the views cost at two sizes of a log. Usage: python -m tests.views.sizes [URL URL]."""

import os
import subprocess
import sys
import tempfile

from tests.cli.tickets import app

SIZES = (20_000, 200_000)
VIEWS = [
    ["tail", "--key", "hot", "-n", "5"],
    ["replay", "--key", "t77", *app()],
    ["why", "t77", *app()],
    ["list", "ticket"],
    ["list", "ticket", "--where", "phase=open", "--order-by=-total", *app()],
    ["send", "ticket", "t9", "Put", '{"ticket": {}}', *app()],
    *([verb] for verb in ("status", "top", "metrics", "retry", "doctor")),
    ["erase", "ticket", "t5"],
    ["compact", *app()],
    ["why", "t77", *app()],
    ["replay", "--key", "t77", *app()],
]
_FILL = """
import sys
from durafold import Send
from durafold.blocking import open_engine
from tests.cli.tickets import Put, Ticket, ticket

with open_engine(sys.argv[1], [ticket]) as engine:
    for start in range(0, int(sys.argv[2]), 100):
        some = range(start, start + 100)
        phases = ("open", "closed")
        engine.send_all([Send(ticket, f"t{n}", Put(Ticket(phases[n % 2], n))) for n in some])
    for n in range(1100):
        engine.send(ticket, "hot", Put(Ticket(total=n)))
"""


def cost(location, view):
    command = [os.path.join(os.path.dirname(sys.executable), "durafold"), *view]
    child = subprocess.Popen([*command, "--data-dir", location], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    assert child.returncode == 0, view
    return f"{used.ru_utime + used.ru_stime:5.2f} s {used.ru_maxrss >> 10:4} MiB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        locations = sys.argv[1:] or [os.path.join(scratch, str(it)) for it in SIZES]
        for location, size in zip(locations, SIZES, strict=True):
            subprocess.run([sys.executable, "-c", _FILL, location, str(size)], check=True)
        for view in VIEWS:
            print(*(cost(it, view) for it in locations), *view[:4], sep="   ", flush=True)
