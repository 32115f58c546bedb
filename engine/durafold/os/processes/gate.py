"""Run as a script, with `python -I -S`: waits to be told a command, and becomes it.

Its parent first records this process in a lease. If the parent dies before it has, the pipe ends
and nothing is run.
"""

import marshal
import os
import signal
import sys
import types


def main(orders: int, report: int) -> None:
    # An empty stand-in for the package, whose own __init__ would import the library.
    package = sys.modules["durafold"] = types.ModuleType("durafold")
    package.__path__ = [os.path.dirname(os.path.dirname(os.path.dirname(__file__)))]
    from durafold.os.processes.identity import Identity
    from durafold.os.processes.tree import mark_self

    try:
        with open(orders, "rb") as pipe:
            identity, argv, env = marshal.load(pipe)
    except (EOFError, ValueError):
        return
    mark_self(Identity(*identity))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.set_inheritable(report, False)
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        os.write(report, b"%d" % (error.errno or 0))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    os._exit(127)
