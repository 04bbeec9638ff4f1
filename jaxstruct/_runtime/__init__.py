"""Batches runs on the available devices, and defines what a family of problems provides."""

from jaxstruct._runtime.simulator import Job, Simulator
from jaxstruct._runtime.status import Status
from jaxstruct._runtime.times import CHECKPOINTS, Checkpoints, checkpoint_times

__all__ = ["CHECKPOINTS", "Checkpoints", "Job", "Simulator", "Status", "checkpoint_times"]
