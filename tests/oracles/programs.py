"""Planning problems as linear programs (Puterman, 2014, Chapters 8 and 9)."""

import numpy as np
from scipy.optimize import linprog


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
