"""Times one peer library on an .npz MDP. It runs in the peer's environment, without jaxstruct."""

import json
import sys
import time
import warnings

import numpy as np


def learn(transitions: np.ndarray, rewards: np.ndarray, horizon: int) -> dict:
    from statisticalrl_learners.MDPs_discrete.UCRL2 import UCRL2

    edges, draws = transitions.cumsum(-1)[..., :-1], np.random.default_rng(0).random(horizon)
    began = time.perf_counter()
    learner, state, total = UCRL2(*rewards.shape, 0.05), 0, 0.0
    learner.reset(state)
    for draw in draws:
        action = learner.play(state)
        reward, following = rewards[state, action], edges[state, action].searchsorted(draw, "right")
        learner.update(state, action, reward, following)
        state, total = following, total + reward
    return {"seconds": time.perf_counter() - began, "value": total / horizon}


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
    task, path, size = sys.argv[1:]
    with np.load(path) as arrays:
        tables = arrays["transitions"].astype(float), arrays["rewards"].astype(float)
    print(json.dumps({"learn": learn, "solve": solve}[task](*tables, int(size))))
