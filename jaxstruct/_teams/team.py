"""A team's members and its rule of sharing; and what a run of it returns."""

from collections.abc import Mapping
from operator import attrgetter
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, limits, names, static
from jaxstruct._core.calls import Configurable, constructs
from jaxstruct._mdp.protocol import Learner, StepLearner
from jaxstruct._mdp.radii import DEFAULT_DELTA
from jaxstruct._runtime.results import Results, Variable
from jaxstruct._teams.sharing import SHARINGS
from jaxstruct._teams.types import MOST_AGENTS, MDPs

ALPHA = checks.Domain("alpha", "at least 0", lambda x: x >= 0)
DEFAULT_AGENTS, DEFAULT_SHARING = 8, "learned"


class Population(PyTree):
    mdps: MDPs | None  # None if it is a function
    draw: MDPs | None = static(None)
    agents: int = static(DEFAULT_AGENTS)


def population(mdps: MDPs, agents: int = DEFAULT_AGENTS) -> Population:
    """The agents and their MDPs: the environment of a team, for `expected` and `tune`.

    Args:
        mdps: One MDP for all; a stack or a list of types with one S, A and `reward_range`, which
            the agents take in turn; a result of `swapped`; or a function that JAX can trace from a
            key to one MDP or a stack, which each run draws.
        agents: The number of agents, at most 1,024. Static.
    """
    agents = checks.whole_number("agents", agents, 1, MOST_AGENTS)
    if callable(mdps) and not isinstance(mdps, PyTree):
        return Population(mdps=None, draw=mdps, agents=agents)
    return Population(mdps=mdps, agents=agents)


class Team(Configurable):
    scales: ClassVar[dict[str, str]] = {"alpha": "non_negative"}

    learner: Learner
    period: Array | None
    alpha: Array | None
    delta: Array | None
    sharing: str = static(DEFAULT_SHARING)

    @property
    def risk(self) -> ArrayLike:
        return getattr(self.learner, "delta", DEFAULT_DELTA) if self.delta is None else self.delta

    def is_valid(self) -> ArrayLike:
        valid = checks.DELTA.holds(self.risk) & self.learner.is_valid()
        valid &= self.period is None or self.period >= 1
        return valid & (self.alpha is None or ALPHA.holds(self.alpha))


@constructs(Team)
def team(
    learner: Learner,
    sharing: str = DEFAULT_SHARING,
    *,
    period: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
    delta: ArrayLike | None = None,
) -> Team:
    r"""A learner and a rule of sharing: the algorithm of a team, for `expected` and `tune`.

    **Rounds.** The agents step together until one of them would overspend its share of an episode's
    budget. With $m$ agents pooled, a pooled count $N$ and the learner's `growth` $g$, that share is
    $\max(1, \lfloor g N / m \rfloor)$, after Agarwal, Ganguly and Aggarwal (2021). Under learned
    sharing, the agent's own count replaces $N / m$. Then each sends its peers the counts and reward
    sums that have changed, and all plan. Agents that share nothing still plan together.

    Members of a sampling learner make their own draws, so they explore different pairs. Optimistic
    members that share everything plan once for all.

    **Learned sharing.** For a pair's counts $c$, with the total $n$ and the reward sum $R$, let

    $$\ell = \sum c \ln \frac{c}{n} + R \ln \frac{R}{n} + (n - R) \ln \Big(1 - \frac{R}{n}\Big).$$

    The evidence that agents $a$ and $b$ differ is the largest, over the pairs that both have
    visited, of

    $$e = \ell(a) + \ell(b) - \ell(a + b) - \frac{w}{2} \ln(1 + \min(n_a, n_b)),$$

    where $w$ is the number of successors that either has seen. With $M$ agents:

    - Two agents are cut for good once $e > \ln(M S A / \delta)$.
    - In each round each agent draws a standard logistic $z$, and pools only the peers with
      $e < \ln(S A) + z$. Without that draw, a few samples from two types can average to a poor pair
      that nobody tries again. A run's `trust` shows the peers with $e < \ln(S A)$.
    - On each pair, the peers' counts are scaled down to at most α times the agent's own, and
      rounded at random. So every agent tries every pair itself.

    Args:
        learner: Any learner that plans. One that pools pairs then pools over pairs and agents.
        sharing: "none"; "all"; "oracle", which is told the types; or "learned". Static.
        period: Talk every so many steps instead. In between, agents plan on their own new counts
            and what they last heard. Traced.
        alpha: α, under learned sharing; by default the number of agents. Traced.
        delta: δ, under learned sharing; by default the learner's, or 0.05. Traced.
    """
    checks.expect_type("learner", learner, Learner, "a Learner, as from frontier()")
    if isinstance(learner, StepLearner):
        raise checks.InputError("a team shares counts, so it needs a learner that plans from them")
    if period is not None and not checks.is_traced(period):
        period = checks.whole_number("period", period, 1, limits.HORIZON)
    sharing = names.look_up("sharing", sharing, SHARINGS)
    if delta is None and sharing == "learned" and not hasattr(learner, "delta"):
        delta = DEFAULT_DELTA
    return Team(
        learner=learner,
        sharing=sharing,
        period=None if period is None else jnp.asarray(period).astype(jnp.int32),
        alpha=None if alpha is None else ALPHA.scalar(alpha),
        delta=None if delta is None else checks.DELTA.scalar(delta),
    )


def _share_trusted(run: "Run", same_type: bool) -> ArrayLike:
    """Return the share of the other agents, of its own type or of others, that an agent trusts."""
    own = np.asarray(run.types[0])
    chosen = ((own[:, None] == own) == same_type) & ~np.eye(own.size, dtype=bool)
    return run.trust[:, chosen].mean(1) if chosen.any() else np.full(len(run.trust), np.nan)


_VARIABLES = {
    "regret": Variable(lambda run: run.regret.sum(1), ("time",)),
    "pseudo_regret": Variable(lambda run: run.pseudo_regret.sum(1), ("time",)),
    "regret_per_agent": Variable(lambda run: run.regret.mean(1), ("time",)),
    "numbers_sent": Variable(attrgetter("numbers_sent")),
    **{x: Variable(attrgetter(x), dtype=np.int32) for x in ("rounds", "episodes", "cap_hits")},
    "trust_within_types": Variable(lambda run: _share_trusted(run, True)),
    "trust_across_types": Variable(lambda run: _share_trusted(run, False)),
    "agent_regret": Variable(lambda run: run.regret[..., -1], ("agent",)),
}


class Run(Results):
    """The result of `teams.simulate`, in the MDPs' reward units.

    Attributes:
        times: [checkpoints] the steps that each agent has taken; the last is the horizon.
        regret: [agent, checkpoints] each agent's, in its own MDP.
        pseudo_regret: [agent, checkpoints] likewise.
        rounds: The rounds of communication, with one at the start; 0 if nobody has a peer.
        numbers_sent: The changed counts and reward sums, once for each peer that they were sent to.
        trust: [agent, peer] whose counts each agent pooled at the end, its own included. Under
            learned sharing, those that it was more likely than not to pool.
        types: [agent] the number of its type.
        episodes: The times that the members planned.
        cap_hits: The number of plans that stopped at their cap.
        status: A `Status` value.
        recorded: The [checkpoints, agent, ...] values of each function in `record`, by name.
    """

    times: Array
    regret: Array
    pseudo_regret: Array
    rounds: Array
    numbers_sent: Array
    trust: Array
    types: Array
    episodes: Array
    cap_hits: Array
    status: Array
    recorded: dict[str, Array] | None = None

    kinds: ClassVar[tuple[str, ...]] = ("env", "member")
    variables: ClassVar[Mapping[str, Variable]] = _VARIABLES
