"""The diameter of a known MDP."""

from jax import Array

from jaxstruct._core.checks import within_limit
from jaxstruct._mdp import limits
from jaxstruct._mdp.episodes import refuse_episodic
from jaxstruct._mdp.model import MDP, centred, checked_mdp
from jaxstruct._mdp.solvers import host
from jaxstruct._runtime.lanes import not_differentiable


def diameter(mdp: MDP, *, max_sweeps: int | None = None) -> Array:
    r"""The longest expected travel time between two states: Definition 15 of Asadi (2022).

    With $T(x \mid \pi, s)$ the steps that the policy $\pi$ takes from $s$ to first reach $x$,

    $$D = \max_{s \ne x} \min_\pi \mathbb{E} \, T(x \mid \pi, s).$$

    It runs on the host, as `solve` does, and has no derivative.

    Args:
        mdp: An MDP of at most 4,096 states. A task from Gymnasium is taken as an endless run.
        max_sweeps: The cap on policy iteration; 10⁷ by default.

    Returns:
        The diameter, which is infinite if some state cannot reach another. It is NaN for an invalid
        traced MDP. If it overflows, or is NaN because a travel time could not be found, a warning
        says why.

    Examples:
        >>> float(diameter(MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]])))
        1.0
    """
    mdp = checked_mdp(mdp)
    within_limit("the number of states for a diameter", mdp.n_states, limits.DIAMETER_STATES)
    return _longest_time("diameter", mdp, max_sweeps)


def one_way_diameter(mdp: MDP, *, max_sweeps: int | None = None) -> Array:
    r"""The longest expected travel time to a state of highest bias (Osband and Van Roy, 2016).

    With $\bar s$ the first such state, and the travel time $T$ of `diameter`, it is

    $$D_\text{ow} = \max_s \min_\pi \mathbb{E} \, T(\bar s \mid \pi, s).$$

    Args:
        mdp: An MDP that never restarts.
        max_sweeps: The cap on policy iteration; 10⁷ by default.

    Returns:
        A time that is at most the diameter. It is infinite if some state cannot get there, and NaN
        in the same cases as `diameter`.
    """
    mdp = checked_mdp(mdp)
    refuse_episodic(mdp, "one_way_diameter")
    return _longest_time("one_way_diameter", mdp, max_sweeps)


def _longest_time(name: str, mdp: MDP, max_sweeps: int | None) -> Array:
    cap, precision = host.sweep_cap(max_sweeps), mdp.rewards.dtype.name

    def call(mdp: MDP) -> Array:
        return host.solved(name, (("time", (), float),), mdp, cap=cap, precision=precision)["time"]

    return not_differentiable(call, f"{name} cannot be differentiated")(centred(mdp))
