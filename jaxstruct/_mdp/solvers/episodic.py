"""The best return of an episode of a fixed length, in a known MDP."""

import jax.numpy as jnp
from jax import Array

from jaxstruct._core import InputError, PyTree
from jaxstruct._core.host import Shapes
from jaxstruct._core.offsets import between
from jaxstruct._mdp.episodes import episodic, start_distribution
from jaxstruct._mdp.model import MDP, centred, checked_mdp, offset_of
from jaxstruct._mdp.solvers import host
from jaxstruct._runtime.lanes import not_differentiable


class EpisodicSolution(PyTree):
    """The result of `solve_episodic`, in the MDP's reward units. Stage 0 is an episode's first.

    Attributes:
        value: The best expected return of an episode, over the start distribution.
        values: [stage, S] the best expected reward from there to the episode's end.
        policy: [stage, S] an optimal action.
        gaps: [stage, S, A] the value that an action gives up; infinite if it is unavailable.
    """

    value: Array
    values: Array
    policy: Array
    gaps: Array


def solve_episodic(mdp: MDP, length: int | None = None) -> EpisodicSolution:
    r"""Find the best expected return of an episode of $H$ steps, by backward induction.

    From $V_H = 0$, each earlier stage has the values

    $$V_k(s) = \max_a \Big( r(s, a) + \sum_x p(x \mid s, a) \, V_{k + 1}(x) \Big).$$

    It runs on the host in double precision, as `solve` does, and has no derivative.

    Args:
        mdp: An MDP from `episodic`, or any MDP if `length` is given.
        length: H. It solves `episodic(mdp, length)`.

    Returns:
        The best return, and by stage the values, an optimal policy and the gaps.

    Examples:
        >>> cycle = MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]])
        >>> float(solve_episodic(cycle, 5).value)
        2.0
    """
    mdp = checked_mdp(mdp) if length is None else episodic(mdp, length)
    if (steps := mdp.episode_length) is None:
        raise InputError("solve_episodic needs a length, or an MDP from episodic")
    shapes: Shapes = (
        ("value", (), float),
        ("values", (steps, mdp.n_states), float),
        ("policy", (steps, mdp.n_states), int),
        ("gaps", (steps, *mdp.rewards.shape), float),
    )
    found, offset = backward_induction(centred(mdp), shapes), between(None, offset_of(mdp))
    found["value"] += steps * offset
    found["values"] += jnp.arange(steps, 0, -1)[:, None] * offset
    return EpisodicSolution(**found)


def backward_induction(mdp: MDP, shapes: Shapes) -> dict[str, Array]:
    """Return those results of `objectives.episodic`, for an episodic MDP with no offset."""

    def call(mdp: MDP) -> dict[str, Array]:
        initial = start_distribution(mdp)
        return host.solved("episodic", shapes, mdp, initial, length=mdp.episode_length)

    return not_differentiable(call, "solve_episodic cannot be differentiated")(mdp)
