"""A user's own code, on one core.

"loops" sets the engine beside the loops that a user would otherwise write. "copies" sets a user's
learner, grouping and measures beside the built-in ones that they copy.
"""

import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import jaxstruct as js
from benchmarks.common import seconds, show, side_by_side, start
from jaxstruct import colme

RUNS, HORIZON, LENGTH = 60, 200_000, 100


class QLearning(js.StepLearner):
    def init(self, key: Array, briefing: js.Briefing) -> Array:
        return jnp.full(jnp.shape(briefing.available), 100.0)

    def act(self, key: Array, q: Array, state: Array) -> Array:
        draw, actions = jax.random.uniform(key), q.shape[1]
        return jnp.where(draw < 0.1, (10 * draw * actions).astype(int), q[state].argmax())

    def observe(
        self, q: Array, state: Array, action: Array, reward: Array, following: Array
    ) -> Array:
        return q.at[state, action].add(
            0.1 * (reward + 0.99 * q[following].max() - q[state, action])
        )


@jax.jit
def own_scan(key: Array, mdp: js.MDP) -> Array:
    """The same learner in one `lax.scan`, with its keys and draws made beforehand."""
    learner, edges = QLearning(), mdp.probabilities.cumsum(-1)[..., :-1]

    def step(carry: tuple[Array, Array], chance: tuple[Array, Array]) -> tuple[object, Array]:
        (q, state), (key, draw) = carry, chance
        action = learner.act(key, q, state)
        following = mdp.successors[state, action, (edges[state, action] < draw).sum()]
        reward = mdp.rewards[state, action]
        return (learner.observe(q, state, action, reward, following), following), reward

    chances = jax.random.split(key, HORIZON), jax.random.uniform(key, (HORIZON,))
    return jax.lax.scan(step, (jnp.full(mdp.rewards.shape, 100.0), mdp.start), chances)[1].sum()


def numpy_ucbvi(mdp: js.MDP, scale: float) -> float:
    """Return the total reward of UCBVI in plain NumPy, which replans when a count has doubled."""
    edges, rewards = np.asarray(mdp.dense(), float).cumsum(-1)[..., :-1], np.asarray(mdp.rewards)
    counts, limit = np.zeros((*rewards.shape, len(rewards))), np.zeros(rewards.shape)
    policy, rng = np.zeros((LENGTH, len(rewards)), int), np.random.default_rng(0)
    for first in range(0, HORIZON, LENGTH):
        if ((visits := counts.sum(-1)) >= limit).any():
            n, limit, values = (
                np.maximum(visits, 1),
                np.maximum(2 * visits, 1),
                np.zeros(len(rewards)),
            )
            bonus = scale * 7 * LENGTH * np.log(5 * n.size * (first + 1) / 0.05) / np.sqrt(n)
            for stage in reversed(range(LENGTH)):
                q = np.where(visits > 0, rewards + bonus + counts @ values / n, np.inf)
                q = np.minimum(q, LENGTH - stage)
                policy[stage], values = (q + 1e-9 * rng.random(q.shape)).argmax(-1), q.max(-1)
        state = 0
        for stage, draw in enumerate(rng.random(LENGTH)):
            action = policy[stage, state]
            counts[state, action, state := edges[state, action].searchsorted(draw)] += 1
    return float((counts.sum(-1) * rewards).sum())


def agent_speed(learner: js.Learner) -> float:
    """Return the steps a second of a live agent that has settled, in a loop that does no more."""
    agent, steps = js.Agent(jax.random.key(0), learner, 25, 2), 20_000
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(steps):
            agent.observe(0, agent.act(0), 1.0, 0)
    return steps / (time.perf_counter() - began)


class OwnUCRL(js.Learner):
    """A copy of `ucrl2_l`."""

    delta: float = 0.05

    def init(self, key: Array, briefing: js.Briefing) -> Array:
        return jnp.zeros(briefing.n_states)

    def plan(self, key: Array, values: Array, counts: js.Counts) -> tuple[js.Plan, Array]:
        plausible = js.confidence_set(js.pool(counts), self.delta)
        best = js.evi(key, plausible, values, tolerance=(counts.visits.sum() + 1.0) ** -0.5)
        return js.Plan(policy=best.policy, budget=js.doubling(counts)), best.values


class OwnClasses(js.Grouping):
    """A copy of the grouping of `c_ucrl`."""

    def estimate(
        self, key: Array, memory: None, counts: js.Counts, delta: ArrayLike
    ) -> tuple[js.Estimate, None]:
        first, second = jax.random.split(key)
        classes = js.approx_equivalence(first, counts, delta=delta)
        return js.pool(counts, classes, js.sort_profiles(second, counts)), memory


def copies(repeats: int) -> None:
    """Time each copy, and show that its result is the built-in's. `OwnUCRL` draws other ties.

    A built-in measure keeps one checkpoint, and a user's keeps 100 unless it is told otherwise.
    """
    key, river = jax.random.key(0), js.envs.river_swim(25, ergodic=True)

    def regret(learner: js.Learner, runs: int) -> Callable[[], Array]:
        return lambda: (
            js.simulate_many(key, river, learner, HORIZON, runs=runs).regret[:, -1].mean()
        )

    in_river = partial(js.expected, key, river, js.ucrl2_l(radius_scale=0.4), 20_000, runs=150)
    in_small = partial(js.expected, key, js.envs.river_swim(6), js.ucrl2_l(), 20_000, runs=400)
    agents = colme.gaussian([0.2, 0.4, 0.8], 0.5, n_agents=100)
    in_colme = partial(js.expected, key, agents, colme.collaborative(), 1000, runs=10)
    final = partial(in_river, measure=_final_regret)
    matches = {  # the copy, and the built-in one
        "Learner: ucrl2_l": (regret(OwnUCRL(), RUNS), regret(js.ucrl2_l(), RUNS)),
        "Grouping: c_ucrl": (
            regret(js.ucrl2_l().with_grouping(OwnClasses()), 20),
            regret(js.c_ucrl(), 20),
        ),
        "Measure: regret": (final, in_river),
        "Measure: regret, checkpoints=1": (partial(final, checkpoints=1), in_river),
        "Measure: regret, in 6 states": (partial(in_small, measure=_final_regret), in_small),
        "Measure: regret, in 6 states, checkpoints=1": (
            partial(in_small, measure=_final_regret, checkpoints=1),
            in_small,
        ),
        "Measure: regret, through record": (
            partial(
                in_river,
                measure=lambda run: run.recorded["own"][-1],
                record={"own": _regret_of_state},
            ),
            in_river,
        ),
        "Measure: coverage": (
            partial(in_river, measure=lambda run: ~run.left_confidence_set, coverage=True),
            partial(in_river, measure="coverage"),
        ),
        "Measure: ColME's squared error": (
            partial(in_colme, measure=lambda run: (run.by_agent.error**2).mean()),
            partial(in_colme, measure="squared_error"),
        ),
    }
    rows = []
    for name, pair in matches.items():
        values = [f"{work():.4g}" for work in pair]  # and compile
        own, built_in = side_by_side([partial(seconds, work) for work in pair], repeats)
        rows.append([name, *values, f"{built_in:.2f}", f"{built_in / own:.2f}"])
    show(rows, ["A copy of", "Its mean", "The built-in's", "Built-in, s", "× the built-in's speed"])


def _final_regret(run: js.Run) -> Array:
    return run.regret[-1]


def _regret_of_state(state: js.State) -> Array:
    return state.regret


def loops(repeats: int) -> None:
    key, river, rows = jax.random.key(0), js.envs.river_swim(25, ergodic=True), []

    def engine(mdp: js.MDP, learner: js.Learner) -> object:
        return partial(js.simulate_many, key, mdp, learner, HORIZON, runs=RUNS)

    matches = {  # ours, the other, and the other's number of runs
        "Q-learning; your own scan": (engine(river, QLearning()), partial(own_scan, key, river), 1),
        "Episodic ucbvi; a NumPy loop": (
            engine(js.episodic(river, LENGTH), js.ucbvi(radius_scale=1e-4)),
            partial(numpy_ucbvi, river, 1e-4),
            1,
        ),
    }
    for make in (js.ucrl2_l, js.frontier):
        pair = engine(river, make(discount=0.99)), engine(river, make())
        matches[f"{make.__name__} at discount 0.99; at 1"] = (*pair, RUNS)
    for name, (ours, other, runs) in matches.items():
        ours(), other()  # compile
        own, theirs = side_by_side([partial(seconds, ours), partial(seconds, other)], repeats)
        rows.append(
            [name, f"{RUNS * HORIZON / own / 1e6:.0f}", f"{theirs / runs / (own / RUNS):.2f}"]
        )
    show(rows, ["Ours; the other", "M steps/s", "× the other"])
    speeds = [
        [make.__name__, f"{agent_speed(make()):,.0f}"] for make in (js.frontier, js.optimistic_q)
    ]
    show(speeds, ["A live agent", "steps/s"])


def main() -> None:
    parts = {"loops": loops, "copies": copies}
    args = start(__doc__, parts)
    for name in args.only:
        parts[name](args.repeats)


if __name__ == "__main__":
    main()
