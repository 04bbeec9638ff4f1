"""ColME and the algorithms that it is compared with."""

# It names the instances of these classes, which must print alike in every process.
from jaxstruct._colme.algorithms import catalog  # noqa: F401
