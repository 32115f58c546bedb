"""Names a program that can't be run, without the secret that may have slipped into its name."""

import os
import re


def shown(program: str) -> str:
    """A whole command line, or `KEY=value`, is easily put where the program belongs.

    So the name is cut at the first space or `=` that is not in the path of an existing folder.
    """
    folder = program
    while folder and not os.path.isdir(folder):
        folder = folder.rpartition(os.sep)[0]
    cut = re.compile(r"[\s=]").search(program, len(folder))
    return f"{program[: cut.end()]}..." if cut and program[cut.end() :] else program
