"""The diameter of a known MDP."""

from jax import Array

from jaxstruct._core.checks import within_limit
from jaxstruct._mdp import limits
from jaxstruct._mdp.episodes import refuse_episodic
from jaxstruct._mdp.model import MDP, centred, checked_mdp
from jaxstruct._mdp.solvers import host
from jaxstruct._runtime.lanes import not_differentiable


def diameter(mdp: MDP, *, max_sweeps: int | None = None) -> Array:
    """The longest expected travel time between two states, each by its best policy.

    This is Definition 15 of Asadi (2022). It is infinite when some state cannot reach another. It
    is NaN for an invalid traced MDP, and, with a warning, if a travel time could not be found.

    >>> float(diameter(MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]])))
    1.0
    """
    mdp = checked_mdp(mdp)
    within_limit("the number of states for a diameter", mdp.n_states, limits.DIAMETER_STATES)
    return _longest_time("diameter", mdp, max_sweeps)


def one_way_diameter(mdp: MDP, *, max_sweeps: int | None = None) -> Array:
    """The longest expected travel time to a state of highest bias (Osband and Van Roy, 2016).

    It is at most the diameter, infinite when some state cannot get there, and otherwise as
    `diameter`. Of several such states, it takes the first.
    """
    mdp = checked_mdp(mdp)
    refuse_episodic(mdp, "one_way_diameter")
    return _longest_time("one_way_diameter", mdp, max_sweeps)


def _longest_time(name: str, mdp: MDP, max_sweeps: int | None) -> Array:
    cap, precision = host.sweep_cap(max_sweeps), mdp.rewards.dtype.name

    def call(mdp: MDP) -> Array:
        return host.solved(name, (("time", (), float),), mdp, cap=cap, precision=precision)["time"]

    return not_differentiable(call, f"{name} cannot be differentiated")(centred(mdp))
