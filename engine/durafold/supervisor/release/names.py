"""The former names of `refusals`."""

from durafold.supervisor.release.refusals import ProcessRequest, must_wait, why_out_of_reach

Request = ProcessRequest
__all__ = ["must_wait", "why_out_of_reach"]
