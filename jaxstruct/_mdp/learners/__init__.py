"""The built-in learners, and the parts that they are made of."""

# It names some instances of a class in `c_ucrl`, which must print alike in every process.
from jaxstruct._mdp.learners import ucrl  # noqa: F401
