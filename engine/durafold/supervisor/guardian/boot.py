"""Run as a script, with `python -I -S`: starts the guardian with the standard library alone."""

import os
import sys
import types

if __name__ == "__main__":
    # An empty stand-in for the package, whose own __init__ would import the library.
    package = sys.modules["durafold"] = types.ModuleType("durafold")
    package.__path__ = [
        os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    ]

    from durafold.supervisor.guardian.server import main

    main()
