"""`simulate` and `simulate_many` for teams."""

import dataclasses
import operator

from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, floats, random
from jaxstruct._core.limits import HORIZON
from jaxstruct._mdp import limits
from jaxstruct._mdp.engine.state import State
from jaxstruct._mdp.engine.truth import needs_classes
from jaxstruct._mdp.protocol import Learner
from jaxstruct._mdp.simulation.jobs import check_learner
from jaxstruct._runtime import CHECKPOINTS, Checkpoints, Job, Simulator, checkpoint_times
from jaxstruct._runtime.family import Once
from jaxstruct._runtime.measures import Record, checked_measures
from jaxstruct._teams.run import Request, run_team
from jaxstruct._teams.team import (
    DEFAULT_AGENTS,
    DEFAULT_SHARING,
    Population,
    Team,
    population,
    team,
)
from jaxstruct._teams.types import MDPs, types_of


def _job(
    key: Array,
    mdps: MDPs,
    learner: Learner,
    horizon: float,
    *,
    agents: int = DEFAULT_AGENTS,
    sharing: str = DEFAULT_SHARING,
    period: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
    delta: ArrayLike | None = None,
    checkpoints: Checkpoints = CHECKPOINTS,
    record: Record[State] | None = None,
) -> Job:
    """Run a team whose agents each take `horizon` steps with `learner`, in copies of their MDPs.

    `team` describes when they talk, and whose counts they pool. A team of one makes exactly the run
    of `jaxstruct.simulate`.

    Args:
        key: A random key.
        mdps: The agents' MDPs, as for `population`.
        learner: Any learner that plans.
        horizon: The number of steps for each agent.
        agents: The number of agents, at most 1,024.
        sharing: "none", "all", "oracle" or "learned", as for `team`.
        period: Talk every so many steps, as for `team`.
        alpha: The cap on the peers' counts, as for `team`.
        delta: The risk of cutting a peer wrongly, as for `team`.
        checkpoints: When to record: a number of times, or the times.
        record: Functions from one agent's `jaxstruct.State` to an array, by name. The state's
            counts are the agent's own. `run.recorded` then has their values.

    Returns:
        A `Run`.
    """
    members = team(learner, sharing, period=period, alpha=alpha, delta=delta)
    return make_job(key, population(mdps, agents), members, horizon, checkpoints, record=record)


def make_job(
    key: Array,
    env: Population,
    members: Team,
    horizon: float,
    checkpoints: Checkpoints,
    once: Once = operator.call,
    record: Record[State] | None = None,
) -> Job:
    key, times, agents = random.as_key(key), checkpoint_times(checkpoints, horizon), env.agents
    checks.within_limit("agents × horizon", agents * int(horizon), HORIZON)
    types = once(types_of, env.draw or env.mdps, needs_classes(members.learner))
    check_learner(mdp := types.mdp, members.learner, relabel=False)
    entries = agents * mdp.rewards.size * max(types.width, mdp.episode_length or 1)
    checks.within_limit("agents × S × A × successors or stages", entries, limits.ENTRIES)
    if members.sharing == "learned":
        entries = agents**2 * mdp.rewards.size * (types.width + 2)
        checks.within_limit(
            "agents² × S × A × (successors + 2), for learned sharing,", entries, 4 * limits.ENTRIES
        )
        if members.alpha is None:
            members = dataclasses.replace(members, alpha=floats(agents))
    request = Request(times=times, agents=agents, record=checked_measures(record))
    return Job(key, types, members, request)


def constants(job: Job) -> dict[str, float]:
    states, actions = job.environment.mdp.rewards.shape
    return {"n_states": states, "n_actions": actions}


SIMULATOR = Simulator(
    run_team,
    result_bytes=lambda job: job.request.agents * (8 * job.request.times.size + job.request.agents),
    refusal="teams.simulate cannot be differentiated, as one run is a step function of its "
    "parameters; use jaxstruct.expected with teams.population and teams.team",
)
simulate, simulate_many = SIMULATOR.entry_points(_job, constants=constants)
