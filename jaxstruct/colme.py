"""Collaborative mean estimation: ColME (Asadi, 2022, Chapter 4) and its graph versions."""

from jaxstruct._colme.algorithms import b_colme, c_colme, collaborative, local, oracle
from jaxstruct._colme.graphs import random_regular_graph
from jaxstruct._colme.online import init, peers, replay, step
from jaxstruct._colme.populations import bernoulli, from_samples, gaussian
from jaxstruct._colme.simulate import draw, simulate, simulate_many
from jaxstruct._colme.strategies import restricted_round_robin, round_robin
from jaxstruct._colme.theory import guarantees, inverse_radius
from jaxstruct._colme.view import View, optimistic_class, optimistic_distance, radius, soft_class
from jaxstruct._colme.weightings import (
    aggressive_weighting,
    class_uniform_weighting,
    estimate,
    overlap_power,
    simple_weighting,
    soft_weighting,
    weights,
)

__all__ = [
    "View",
    "aggressive_weighting",
    "b_colme",
    "bernoulli",
    "c_colme",
    "class_uniform_weighting",
    "collaborative",
    "draw",
    "estimate",
    "from_samples",
    "gaussian",
    "guarantees",
    "init",
    "inverse_radius",
    "local",
    "optimistic_class",
    "optimistic_distance",
    "oracle",
    "overlap_power",
    "peers",
    "radius",
    "random_regular_graph",
    "replay",
    "restricted_round_robin",
    "round_robin",
    "simple_weighting",
    "simulate",
    "simulate_many",
    "soft_class",
    "soft_weighting",
    "step",
    "weights",
]
