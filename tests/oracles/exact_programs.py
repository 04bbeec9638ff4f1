"""The dual linear programs of Puterman (2014), Sections 6.9 and 9.3, in rational arithmetic.

A floating-point solver would drop the probabilities of 10⁻⁹ that these are needed for.
"""

from fractions import Fraction

import numpy as np

rational = np.frompyfunc(lambda x: Fraction(float(x)), 1, 1)


def _maximise(objective, matrix, right):
    """max objective·x over x ≥ 0 with matrix·x = right ≥ 0, by the simplex method in two phases."""
    rows, columns = matrix.shape
    table = np.vstack([np.c_[matrix, right], np.r_[objective, 0], np.r_[matrix.sum(0), sum(right)]])
    basis = list(range(-rows, 0))  # artificial variables, which never come back

    def pivot(row, column):
        table[row] /= table[row, column]
        for other in np.flatnonzero(table[:, column] != 0):
            if other != row:
                table[other] -= table[other, column] * table[row]
        basis[row] = column

    def climb(goal):  # Bland's rule, which cannot cycle
        while (rising := np.flatnonzero(table[goal, :columns] > 0)).size:
            own = table[:, rising[0]]
            limits = [(table[i, -1] / own[i], basis[i], i) for i in range(rows) if own[i] > 0]
            pivot(min(limits)[2], rising[0])

    climb(-1)
    assert table[-1, -1] == 0
    for row in range(rows):
        if basis[row] < 0 and (usable := np.flatnonzero(table[row, :columns] != 0)).size:
            pivot(row, usable[0])
    climb(-2)
    return -table[-2, -1]


def _balance(transitions, discount=1):
    """[S, S·A] what each pair takes out of each state. Staying makes each row sum to exactly 1."""
    states, actions, _ = transitions.shape
    own = rational(np.repeat(np.eye(states), actions, 0))
    moves = rational(transitions.reshape(-1, states)) * (1 - own)
    moves += own * (1 - moves.sum(1, keepdims=True))
    return own.T, (own - Fraction(discount) * moves).T


def optimal_gain(transitions, rewards, start=0):
    own, balance = _balance(transitions)
    matrix = np.block([[balance, 0 * balance], [own, balance]])
    objective = np.r_[rational(rewards.ravel()), rational(0 * rewards.ravel())]
    return float(_maximise(objective, matrix, rational(np.eye(len(matrix))[len(own) + start])))


def optimal_value(transitions, rewards, discount, start=0):
    balance, first = _balance(transitions, discount)[1], rational(np.eye(len(rewards))[start])
    return float(_maximise(rational(rewards.ravel()), balance, first))
