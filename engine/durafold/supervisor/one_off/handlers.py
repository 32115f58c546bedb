"""What serves the lease of a one-off, beside the cleanup kit's own handlers."""

from durafold import Attempt
from durafold.cleanup import Resource, releaser
from durafold.supervisor.one_off.leases import RELEASE_FOLDER


async def stop_using(folder: Resource, attempt: Attempt) -> None:
    """Only the record goes. Deleting a release's folder is the deploy tool's business."""


HANDLERS = [releaser(RELEASE_FOLDER, stop_using, trio=True)]
