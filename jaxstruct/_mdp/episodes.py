"""Turns an MDP into a task of episodes of a fixed length."""

import dataclasses

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxstruct._core import checks
from jaxstruct._core.checks import InputError, Numbers, array_module, is_traced
from jaxstruct._core.offsets import restored_exactly
from jaxstruct._mdp import limits
from jaxstruct._mdp.model import MDP, ROW_TOLERANCE, centred, checked_mdp, offset_of


def episodic(
    mdp: MDP, length: int, *, start: ArrayLike | None = None, terminal: ArrayLike | None = None
) -> MDP:
    """The same MDP, restarted every `length` steps.

    `solve_episodic` solves it, and a run's regret is against the best expected return of each
    episode. A task from Gymnasium gets back its start distribution and its endings. Those lead to
    one more state, the last, which is terminal.

    A `Planner` plans by backward induction, and only at a restart after its episode rule is met.
    All stages share the counts. Your own `Learner` finds the length in `briefing.episode_length`,
    and may return a policy with a leading axis of stages. A `StepLearner` sees every step but the
    restart. It is not told the stage, and may count the steps itself.

    Args:
        mdp: The MDP to restart.
        length: The steps of an episode. `length` × S × A may be at most 2²⁴.
        start: [S] a distribution to restart from, in place of the MDP's start state.
        terminal: [S] a mask of the states that, once entered, absorb and pay 0 until the restart.

    Returns:
        An MDP whose `episode_length` is `length`.

    Examples:
        >>> import jaxstruct as js
        >>> episodic(js.envs.river_swim(6), 20).episode_length
        20
    """
    mdp = checked_mdp(mdp)
    own = with_its_endings(mdp)
    if terminal is not None:
        own = _absorbing(own, _by_state("terminal", terminal, mdp, own) != 0)
    length = checked_length(length, own)
    initial = own.initial if start is None else _distribution(_by_state("start", start, mdp, own))
    return dataclasses.replace(
        own,
        episode_length=length,
        initial=initial,
        attempt_length=mdp.attempt_length if length == mdp.attempt_length else None,
    )


def with_its_endings(mdp: MDP) -> MDP:
    """Return a task from Gymnasium with its endings, or any other MDP as it is."""
    if (task := mdp.with_endings) is None:
        return mdp
    if not is_traced(mdp):
        own, endless = np.asarray(task.rewards)[:-1], np.asarray(mdp.rewards)
        slack = 1e-4 * abs(np.asarray(task.reward_range)).max()
        if own.shape != endless.shape or not np.allclose(own, endless, rtol=0, atol=slack):
            raise InputError(
                "the rewards of this task were replaced after from_gymnasium, so those of its "
                "endings are not known; change them with a wrapper, such as TransformReward"
            )
    return checked_mdp(task)


def checked_length(steps: object, mdp: MDP) -> int:
    length = checks.whole_number("the episode length", steps, 1, limits.ENTRIES)
    checks.within_limit(
        "episode length × states × actions", length * mdp.rewards.size, limits.ENTRIES
    )
    return length


def _by_state(name: str, value: object, mdp: MDP, own: MDP) -> Numbers:
    """Check an [S] array, and extend it to the state that `own` may have added."""
    array = checks.numbers(name, value)
    checks.expect_shape(name, array, (mdp.n_states,), "[S]")
    return array_module(array).pad(array, (0, own.n_states - mdp.n_states))


def _distribution(chances: Numbers) -> Array:
    if not is_traced(chances) and not (
        (chances >= 0).all() and abs(chances.sum() - 1) <= ROW_TOLERANCE
    ):
        raise InputError(f"start must be probabilities that sum to 1, not to {chances.sum():.7g}")
    return checks.floats(chances)


def _absorbing(mdp: MDP, terminal: Numbers) -> MDP:
    xp = array_module(mdp, terminal)
    own, offset, stays = centred(mdp), offset_of(mdp), terminal[:, None, None]
    paid = own.rewards if own.transition_rewards is None else own.transition_rewards
    paid, bounds = (xp.asarray(restored_exactly(offset, x)) for x in (paid, own.reward_range))
    if mdp.bernoulli and not is_traced(bounds) and 0 not in bounds:
        raise InputError(
            "with Bernoulli rewards, a terminal state needs a range that starts or ends at 0"
        )
    absorbing = MDP.from_successors(
        xp.where(stays, np.arange(mdp.n_states)[:, None, None], mdp.successors),
        mdp.probabilities,
        xp.where(stays if paid.ndim == 3 else stays[..., 0], 0, paid),
        mdp.start,
        reward_range=xp.stack([xp.minimum(bounds[0], 0), xp.maximum(bounds[1], 0)]),
        bernoulli=mdp.bernoulli,
        available=mdp.available | stays[..., 0],
    )
    return dataclasses.replace(absorbing, initial=mdp.initial, coordinates=mdp.coordinates)


def refuse_episodic(mdp: MDP, what: str) -> None:
    if mdp.episode_length is not None:
        raise InputError(f"{what} is for an MDP that never restarts; see solve_episodic")


def start_distribution(mdp: MDP) -> Array:
    if mdp.initial is not None:
        return mdp.initial
    return checks.floats(checks.in_numpy_if_known(mdp.start) == np.arange(mdp.n_states))
