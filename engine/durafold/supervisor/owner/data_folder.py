"""Makes the data folder, and says who else has a way into it."""

import contextlib
import os
import stat

from durafold import Refused, StorageError
from durafold.os import files, sockets
from durafold.supervisor import presence
from durafold.supervisor.control.client import advertised_socket
from durafold.toolkit import require_own


def make(path: str) -> None:
    """A folder that already has other things in it is the user's, and keeps its mode."""
    require_own(path)
    try:
        files.make_folders(path)
        if not os.listdir(path):
            with contextlib.suppress(PermissionError):  # It is root's, as a volume may be.
                os.chmod(path, 0o700)
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
            with open(os.open(os.path.join(path, ".gitignore"), flags, 0o600), "w") as file:
                file.write("*\n")
    except OSError as error:
        verb = "used" if os.path.isdir(path) else "made"
        raise StorageError(f"the data folder {path} can't be {verb}: {error.strerror}") from None


def require_same_user(path: str) -> None:
    """Or `sudo durafold up` would hand a user's supervisor, its files and its children to root."""
    with contextlib.suppress(OSError), sockets.connect(advertised_socket(path)) as connection:
        pid, uid = sockets.peer(connection)
        if pid == presence.holder(path, "owner") and uid != os.geteuid():
            raise Refused(
                "another_user", f"the supervisor runs as uid {uid}: run `durafold up` as that user"
            )


def exposure(path: str) -> str | None:
    """A warning if others can write in it. To list it tells them nothing: its parts are private."""
    with contextlib.suppress(OSError):
        if (mode := stat.S_IMODE(os.stat(path).st_mode)) & 0o022:
            return (
                f"other users can write in {path} (mode {mode:o}), so they can replace the log "
                "and the commands: run `chmod go-w` on it"
            )
    return None
