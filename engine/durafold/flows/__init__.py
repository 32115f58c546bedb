"""Flows: machines that are written as an `async def`. docs/flows.md is the manual."""

from durafold.flows.calls import Run
from durafold.flows.errors import Cancelled, ChildFailed, FlowFailed, StepFailed
from durafold.flows.flow import Flow, flow
from durafold.flows.state import Cancel, Failure, FlowState, Start, Wait
from durafold.flows.steps import Step, StepEffect, step

__all__ = [
    "Cancel",
    "Cancelled",
    "ChildFailed",
    "Failure",
    "Flow",
    "FlowFailed",
    "FlowState",
    "Run",
    "Start",
    "Step",
    "StepEffect",
    "StepFailed",
    "Wait",
    "flow",
    "step",
]
