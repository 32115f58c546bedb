"""Words for the workspace machine."""

from durafold.supervisor.job.model import File
from durafold.words.base import Words


class WorkspaceWords(Words):
    def stage(self, state: File) -> str:
        return "writing" if state.draft else "written" if state.version else "unwritten"

    def in_use(self, state: File) -> str | None:
        return "it is being written" if state.draft else None
