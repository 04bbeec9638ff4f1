import jax
import numpy as np

KEY = jax.random.key(0)


def random_arrays(rng, states, actions, width):
    """Transitions with `width` successors a row, and rewards."""
    transitions = np.zeros((states, actions, states))
    for pair in np.ndindex(states, actions):
        transitions[pair][rng.choice(states, width, replace=False)] = rng.dirichlet(np.ones(width))
    return transitions, rng.random((states, actions))


def deterministic(successors):
    """Transitions from an [S, A] table of next states."""
    return np.eye(len(successors))[np.asarray(successors)]


def lane(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_same_but_for_rounding(first, second):
    for one, other in zip(*map(jax.tree.leaves, (first, second)), strict=True):
        if one.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-4)
        else:
            np.testing.assert_array_equal(one, other)
