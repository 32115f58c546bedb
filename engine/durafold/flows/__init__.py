"""Flows: machines that are written as an `async def`. docs/flows.md is the manual."""

from durafold.flows.calls import Run
from durafold.flows.errors import Cancelled, ChildFailed, FlowFailed, StepFailed
from durafold.flows.flow import Flow, FlowOptions, flow
from durafold.flows.history import History
from durafold.flows.state import Cancel, Failure, FlowState, Message, Parent, Start, Wait
from durafold.flows.steps import Step, StepEffect, StepOptions, step

__all__ = [
    "Cancel",
    "Cancelled",
    "ChildFailed",
    "Failure",
    "Flow",
    "FlowFailed",
    "FlowOptions",
    "FlowState",
    "History",
    "Message",
    "Parent",
    "Run",
    "Start",
    "Step",
    "StepEffect",
    "StepFailed",
    "StepOptions",
    "Wait",
    "flow",
    "step",
]
