"""Whether a Litestream program is one that durafold can work with. It blocks."""

import re
import subprocess

from durafold.supervisor.instance.replicas.address import NO_LITESTREAM, ReplicaError

OLDEST, NEWEST_KNOWN = (0, 5, 10), (0, 5, 16)
_PATIENCE = 30.0


def version_of(program: str) -> tuple[int, ...] | None:
    """None for a build that names no release. Raises if it is too old, or does not run."""
    try:
        done = subprocess.run(
            [program, "version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise ReplicaError("no_litestream", f"{program} does not run: {error}") from None
    # Go names a build between releases v0.0.0-TIME-COMMIT, if it has no tag to go by.
    found = re.match(r"v?(?!0\.0\.0-)(\d+)\.(\d+)\.(\d+)", done.stdout.decode(errors="replace"))
    if found is None:
        return None
    if (version := tuple(map(int, found.groups()))) < OLDEST:
        raise ReplicaError("no_litestream", f"{found[0]} is too old: {NO_LITESTREAM}")
    return version
