"""What is raised inside a flow, and by the result of one that has failed."""

from durafold import Error


class FlowFailed(Error):
    """Raise it in a flow to fail the run. Its code and its message are stored."""

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message or code

    def __str__(self) -> str:
        return self.message


class StepFailed(FlowFailed):
    """A step has been given up. If `uncertain`, it may have happened all the same.

    A step may raise it too, to give up at once.
    """

    def __init__(self, message: str, *, uncertain: bool = True, step: str = "") -> None:
        super().__init__("step_failed", message)
        self.args = (message,)
        self.uncertain = uncertain
        self.step = step
        """The name of the step, or of the child flow."""
        self.others: tuple[StepFailed, ...] = ()
        """The later failures of the same `run.all`."""
        self._was_stopped = False
        self._may_be_dropped = False
        """By a race that its branch has lost. Not so if the step may have been an undo."""

    def __str__(self) -> str:
        return f"{self.step} failed: {self.message}" if self.step else self.message


class ChildFailed(StepFailed):
    """A child flow has failed or was cancelled. `code` is that of its failure."""


class Cancelled(BaseException):
    """The run was cancelled, or this branch of `run.all` or `run.race` is no longer wanted.

    It is raised once. A run that catches it and returns has succeeded.
    """


class Misuse(BaseException):
    """The flow does what can't be replayed. `except Exception` must not hide that."""


class Misfit(Exception):
    """The code does not do what the run's history says that it did."""
