"""The engine beside the loops that a user would otherwise write, on one core."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxstruct as js
from benchmarks.common import seconds, show, side_by_side, start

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


def main() -> None:
    repeats, key, rows = start(__doc__).repeats, jax.random.key(0), []
    river = js.envs.river_swim(25, ergodic=True)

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


if __name__ == "__main__":
    main()
