"""Times one peer library on an .npz MDP. It runs in the peer's environment, without jaxstruct."""

import contextlib
import importlib
import io
import json
import sys
import time
import warnings

import numpy as np


def learner_for(task: str, states: int, actions: int) -> object:
    """The peer's learner, planning to within 1/√t as ours do, where it would go to 1/t."""
    name = task.split("-")[0].upper()
    module = importlib.import_module(f"statisticalrl_learners.MDPs_discrete.{name}")
    if name == "IMED_RL":
        return imed_rl(module, states, actions, mended=task.endswith("mended"))
    learner = getattr(module, name)(states, actions, 0.05)
    if name != "UCRL2":
        method = "VI" if name == "PSRL" else "EVI"
        plan = getattr(learner, method)
        setattr(learner, method, lambda *args, epsilon: plan(*args, epsilon=epsilon**0.5))
    if task == "ucrl3-mended":
        # Its support search sums the keys of a dictionary of probabilities, so it adds no state.
        module.sum = lambda items: sum(items.values() if isinstance(items, dict) else items)
    if task == "ucrl3-plain":
        ranges = learner.compute_ranges

        def without_its_rule_for_sure_moves() -> None:
            """Where only one successor was seen, it raises the lower bound to 0.5^(1/n)."""
            ranges()
            for pair, seen in np.ndenumerate(learner.p_estimate):
                if len(seen) == 1:
                    lowest = learner.q_lower(1.0, learner.Nk[pair], learner.deltaSA)
                    learner.p_lower[pair] = dict.fromkeys(seen, lowest)

        learner.compute_ranges = without_its_rule_for_sure_moves
    learner.reset(0)
    if task == "psrl-sparse":
        learner.p_pseudoCounts /= states
        learner.new_episode()
    return learner


def imed_rl(module: object, states: int, actions: int, mended: bool) -> object:
    """Its divergence is ln B too large, where B bounds r + b, so it explores less than printed."""
    learner = module.IMEDRL(states, actions)
    indices = learner.multinomial_imed

    def without_the_logarithm(state: int) -> None:
        indices(state)
        q = learner.rewards[state] + learner.transitions[state] @ learner.phi
        learner.index -= (
            (q < q.max()) * learner.state_action_pulls[state] * np.log(1 + learner.phi.max())
        )

    if mended:
        learner.multinomial_imed = without_the_logarithm
    learner.reset(0)
    return learner


def learn(task: str, transitions: np.ndarray, rewards: np.ndarray, horizon: int, seed: int) -> dict:
    np.random.seed(seed)
    edges, draws = transitions.cumsum(-1)[..., :-1], np.random.default_rng(seed).random(horizon)
    learner, state, total = learner_for(task, *rewards.shape), 0, 0.0
    began = time.perf_counter()
    for draw in draws:
        action = learner.play(state)
        reward, following = rewards[state, action], edges[state, action].searchsorted(draw, "right")
        learner.update(state, action, reward, following)
        state, total = following, total + reward
    return {"seconds": time.perf_counter() - began, "value": total}


def solve(transitions: np.ndarray, rewards: np.ndarray, cap: int) -> dict:
    from mdptoolbox.mdp import RelativeValueIteration
    from scipy.sparse import csr_matrix

    matrices = [
        csr_matrix(table / table.sum(1, keepdims=True)) for table in transitions.swapaxes(0, 1)
    ]
    with warnings.catch_warnings(action="ignore"):
        solver = RelativeValueIteration(matrices, rewards, epsilon=1e-6, max_iter=cap)
    began = time.perf_counter()  # its input checks are not counted
    solver.run()
    return {"seconds": time.perf_counter() - began, "value": solver.average_reward}


if __name__ == "__main__":
    task, path, size, seed = sys.argv[1:]
    with np.load(path) as arrays:
        tables = arrays["transitions"].astype(float), arrays["rewards"].astype(float)
    with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
        found = (
            solve(*tables, int(size))
            if task == "solve"
            else learn(task, *tables, int(size), int(seed))
        )
    print(json.dumps(found))
