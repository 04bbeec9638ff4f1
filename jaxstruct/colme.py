"""Collaborative mean estimation: ColME (Asadi, 2022, Chapter 4), its versions, and shrinkage."""

from jaxstruct._colme.algorithms.catalog import (
    b_colme,
    b_oracle,
    c_colme,
    c_oracle,
    collaborative,
    james_stein,
    local,
    mixture,
    oracle,
    regression,
)
from jaxstruct._colme.algorithms.strategies import restricted_round_robin, round_robin
from jaxstruct._colme.algorithms.weightings import (
    aggressive_weighting,
    class_uniform_weighting,
    estimate,
    overlap_power,
    simple_weighting,
    soft_weighting,
    weights,
)
from jaxstruct._colme.estimation.fit import fit, validate
from jaxstruct._colme.graphs import random_regular_graph
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.simulation.custom import population
from jaxstruct._colme.simulation.online import init, peers, replay, step
from jaxstruct._colme.simulation.populations import bernoulli, gaussian, linear
from jaxstruct._colme.simulation.recorded import from_samples
from jaxstruct._colme.simulation.simulate import draw, simulate, simulate_many
from jaxstruct._colme.simulation.state import State
from jaxstruct._colme.theory import guarantees, inverse_radius
from jaxstruct._colme.view import View, optimistic_class, optimistic_distance, radius, soft_class
from jaxstruct._report.estimates import plot

__all__ = [
    "fit", "validate", "plot",
    "gaussian", "bernoulli", "linear", "from_samples", "population", "random_regular_graph",
    "collaborative", "local", "oracle", "b_colme", "c_colme", "b_oracle", "c_oracle",
    "james_stein", "mixture", "regression", "Algorithm",
    "simulate", "simulate_many", "draw", "State", "init", "step", "replay", "peers",
    "View", "radius", "optimistic_distance", "optimistic_class", "soft_class",
    "round_robin", "restricted_round_robin",
    "simple_weighting", "soft_weighting", "aggressive_weighting", "class_uniform_weighting",
    "overlap_power", "weights", "estimate",
    "guarantees", "inverse_radius",
]  # fmt: skip
