"""Run in the data folder. The arguments are the address, the settings and the generation's key."""

import sys

from durafold.supervisor.proxy.program.server import main

if __name__ == "__main__":
    main(*sys.argv[1:])
