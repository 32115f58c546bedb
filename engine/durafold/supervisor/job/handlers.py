"""Renames a draft into place, or has it removed."""

import errno
import os
from urllib.parse import quote, unquote_to_bytes

from durafold import Attempt, AttemptFailed, Handler, Retry, Send
from durafold.cleanup import HANDLERS as CLEANUP_HANDLERS
from durafold.cleanup import releaser
from durafold.kits.cleanup.model import Hold, Release, Resource, cleanup
from durafold.os import workspace as disk
from durafold.supervisor.job.model import Failure, NoteNotWritten, NoteWritten, Publish, workspace

_DRAFT = "workspace.draft"
_TELLS_NOTHING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def stored(root: str) -> str:
    """The log takes only Unicode, and a folder's name may be any bytes."""
    return quote(os.fsencode(root))


def _real(stored_root: str) -> str:
    return os.fsdecode(unquote_to_bytes(stored_root))


def draft_resource(stored_root: str, path: str) -> Resource:
    return Resource(_DRAFT, path, stored_root)


def publish(effect: Publish, attempt: Attempt) -> NoteWritten | list[Send]:
    draft, root = effect.draft, _real(effect.draft.root)
    try:
        disk.rename_draft(root, draft.path, draft.destination, draft.inode, draft.replaces)
    except OSError as error:
        if attempt.uncertain and error.errno in _TELLS_NOTHING:
            raise  # An earlier run may have renamed it.
        failure = Failure(effect.write, *disk.meaning(error))
        # In a scope of its own, where no other cleanup can be in the way.
        scope = f"workspace/{os.path.basename(draft.path)}"
        return [
            Send(workspace, attempt.key, NoteNotWritten(failure)),
            Send(cleanup, scope, Hold("draft", (draft_resource(draft.root, draft.path),))),
            Send(cleanup, scope, Release("draft")),
        ]
    disk.sync_rename(root, draft.path, draft.destination)
    return NoteWritten(effect.write)


def remove_draft(resource: Resource, attempt: Attempt) -> None:
    try:
        disk.remove_draft(_real(resource.identity), resource.name)
    except OSError as error:
        raise AttemptFailed(f"a draft can't be removed: {disk.meaning(error)[1]}") from error


HANDLERS = (
    Handler(publish, retry=Retry(max_delay=5.0), independent=True),
    releaser(_DRAFT, remove_draft),
    *CLEANUP_HANDLERS,
)
