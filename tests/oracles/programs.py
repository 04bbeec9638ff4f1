"""Planning problems as linear programs (Puterman, 2014, Chapters 8 and 9)."""

import numpy as np
from scipy.optimize import linprog, minimize


def _drift(transitions):
    """[S·A, S] rows of p(·|s, a) − 1{· = s}."""
    states = len(transitions)
    return (transitions - np.eye(states)[:, None]).reshape(-1, states)


def optimal_gains(transitions, rewards):
    """Each state's gain, multichain or not: the least g with P g ≤ g and r + P h ≤ g + h."""
    states, actions = rewards.shape
    drift, own = _drift(transitions), np.repeat(np.eye(states), actions, 0)
    result = linprog(
        np.r_[np.ones(states), np.zeros(states)],
        np.block([[drift, 0 * drift], [-own, drift]]),
        np.r_[np.zeros(rewards.size), -rewards.ravel()],
        bounds=(None, None),
    )
    return result.x[:states]


def diameter(transitions):
    states, actions, _ = transitions.shape
    longest = 0
    for target in range(states):
        moving = np.repeat(np.arange(states) != target, actions)
        bounds = [(0, 0 if state == target else None) for state in range(states)]
        times = linprog(
            -np.ones(states), -_drift(transitions)[moving], np.ones(moving.sum()), bounds=bounds
        ).x
        longest = max(longest, times.max())
    return longest


def best_in_ball(centre, radius, values):
    """max q·values over distributions q within `radius` of `centre` in L1."""
    size = len(values)
    eye, ones = np.eye(size), np.ones((1, size))
    result = linprog(
        np.r_[-values, np.zeros(size)],
        np.block([[eye, -eye], [-eye, -eye], [0 * ones, ones]]),
        np.r_[centre, -centre, radius],
        np.c_[ones, 0 * ones],
        [1],
    )
    return -result.fun


def best_in_box(lower, upper, values, among=None):
    """max q·values over q in the box that sum to at most 1, and are 0 off `among`."""
    kept = np.ones(len(values), bool) if among is None else among
    bounds = np.c_[lower, upper] * kept[:, None]
    return -linprog(-values, np.ones((1, len(values))), [1], bounds=bounds).fun


def best_on_adaptive_support(lower, upper, seen, values, slack):
    """UCRL3's maximum: add the best states left out, one by one, while they are worth too much."""
    heights = values - values.min()
    support = seen | (heights == heights.max())
    while True:
        inside, outside = (best_in_box(lower, upper, heights, side) for side in (support, ~support))
        if outside <= min(inside, slack * heights.max()):
            return values.min() + inside
        support[np.where(support, -1, heights).argmax()] = True


def best_in_kl_ball(centre, radius, values):
    """max q·values over distributions q with KL(centre, q) ≤ `radius`."""
    seen, scale = centre > 0, np.ptp(values)

    def room(z):  # q = z², in which the ball is nearly round
        return 1 - centre[seen] @ np.log(centre[seen] / z[seen] ** 2) / radius

    result = minimize(
        lambda z: -(z**2) @ values / scale,
        np.sqrt(centre + 1e-3 * min(radius, 1)),
        jac=lambda z: -2 * z * values / scale,
        method="SLSQP",
        bounds=[(1e-6, 1)] * len(centre),
        constraints=[
            {"type": "eq", "fun": lambda z: z @ z - 1, "jac": lambda z: 2 * z},
            {"type": "ineq", "fun": room, "jac": lambda z: 2 * centre / z / radius},
        ],
        options={"ftol": 1e-11, "maxiter": 500},
    )
    assert room(result.x) > -1e-5
    return result.x**2 @ values
