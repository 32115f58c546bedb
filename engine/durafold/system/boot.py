"""Run as a script, with `python -I -S`: like `python -m`, from the copy that this file is in.

A plain `up` of an older version starts this path, and asks for the owner as `durafold.daemon`.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))

    from durafold.supervisor.owner import memory
    from durafold.supervisor.owner.runtimes import copies

    memory.defer_imports()
    copies.hold_current()
    module = sys.argv.pop(1).replace("durafold.daemon", "durafold.supervisor.owner")
    runpy.run_module(module, run_name="__main__", alter_sys=True)
