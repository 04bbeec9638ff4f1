"""Checks dense and sparse input, and converts it to the [S, A, W] rows of MDPs and counts."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from jax import Array, lax

from jaxstruct._core import PyTree, checks
from jaxstruct._core.checks import InputError, Numbers, is_traced
from jaxstruct._mdp import limits

if TYPE_CHECKING:
    from scipy import sparse

LAYOUTS = ("SAS", "ASS")


class SparseRows(PyTree):
    """The base class of tables that list up to W successors for each state and action."""

    successors: Array

    @property
    def n_states(self) -> int:
        """The number of states, S."""
        return self.successors.shape[-3]

    @property
    def n_actions(self) -> int:
        """The number of actions, A."""
        return self.successors.shape[-2]


def state_first(transitions: object, rewards: Numbers, layout: str) -> tuple[object, Numbers]:
    """Bring arrays in either layout to [S, A, S], and rewards by state to [S, A]."""
    if str(layout).upper() not in LAYOUTS:
        raise InputError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    if layout.upper() == "SAS":
        return transitions, rewards
    table = checks.numbers("transitions", transitions)
    if table.ndim != 3 or table.shape[1] != table.shape[2]:
        raise InputError(f"transitions must have shape [A, S, S], not {list(table.shape)}")
    if rewards.ndim == 3:
        checks.expect_shape("rewards", rewards, table.shape, "[A, S, S]")
        rewards = rewards.swapaxes(0, 1)
    elif rewards.ndim == 1:
        rewards = rewards[:, None].repeat(len(table), 1)
    return table.swapaxes(0, 1), rewards


def dense_table(name: str, value: object) -> Numbers:
    """Return an [S, A, S] array, or refuse another layout."""
    table = checks.numbers(name, value)
    shape = table.shape
    if len(shape) != 3 or shape[0] != shape[2]:
        message = f"{name} must have shape [S, A, S], not {list(shape)}"
        if len(shape) == 3 and shape[1] == shape[2]:
            message += f"; this looks like [A, S, S], so pass {name}.transpose(1, 0, 2)"
            message += ', or for an MDP layout="ASS" (--layout ASS)'
        raise InputError(message)
    limits.check_table(shape[0], shape[1], 1)
    checks.within_limit(f"the number of entries in {name}", table.size, limits.DENSE_ENTRIES)
    return table


def refuse_pairs(bad: Numbers, values: Numbers, message: str) -> None:
    """Raise for the first pair that is `bad`. `message` has a {} for its value."""
    if bad.any():
        index = checks.first(bad)
        raise InputError(f"state {index[0]}, action {index[1]}: {message.format(values[index])}")


def sparsify(table: Numbers, width: int | None) -> tuple[Numbers, Numbers]:
    """Return the columns and values of each row's `width` largest entries.

    The default width is the least that loses nothing, which for a traced table is S.
    """
    states, actions, _ = table.shape
    needed = states if is_traced(table) else max(1, int(np.count_nonzero(table, axis=-1).max()))
    width = needed if width is None else checks.whole_number("width", width, 1, states)
    limits.check_table(states, actions, width)
    if is_traced(table):
        values, columns = lax.top_k(table, width)
        return columns, values
    if width < needed:
        raise InputError(f"width is {width}, but one pair has {needed} successors")
    support = np.argsort(table == 0, axis=-1, kind="stable")[..., :width]
    return support, np.take_along_axis(table, support, axis=-1)


def padded(pairs: np.ndarray, shape: tuple[int, int], *columns: np.ndarray) -> list[np.ndarray]:
    """Lay each column out as [S, A, W], given the flat index of each entry's pair."""
    limits.check_table(*shape, 1)
    lengths = np.bincount(pairs, minlength=shape[0] * shape[1])
    width = max(1, int(lengths.max()))
    limits.check_table(*shape, width)
    order = np.argsort(pairs, kind="stable")
    slots = np.arange(pairs.size) - (lengths.cumsum() - lengths)[pairs[order]]
    tables = [np.zeros((lengths.size, width), column.dtype) for column in columns]
    for table, column in zip(tables, columns, strict=True):
        table[pairs[order], slots] = column[order]
    return [table.reshape(*shape, width) for table in tables]


def successor_lists(transitions: object, rewards: object) -> tuple[np.ndarray, np.ndarray, object]:
    """Convert the arguments of `MDP.from_sparse` to those of `MDP.from_successors`."""
    from scipy import sparse

    matrix = _by_pair("transitions", transitions)
    shape = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
    entries = sparse.coo_array(matrix)
    entries.eliminate_zeros()
    columns = [entries.col, entries.data]
    if (
        sparse.issparse(rewards)
        and (table := sparse.coo_array(rewards)).shape == shape != matrix.shape
    ):
        rewards = table.toarray()
    elif sparse.issparse(rewards) or (
        isinstance(rewards, Iterable) and any(np.ndim(x) == 2 for x in rewards)
    ):
        paid = _by_pair("rewards", rewards)
        if paid.shape != matrix.shape:
            raise InputError("rewards by transition must have the shape of the transitions")
        columns.append(np.asarray(paid[entries.row, entries.col]))
    successors, probabilities, *by_outcome = padded(entries.row, shape, *columns)
    return successors, probabilities, by_outcome[0] if by_outcome else rewards


def _by_pair(name: str, matrices: object) -> "sparse.csr_array":
    """Return a new [S·A, S] matrix whose row s·A + a is the pair (s, a)."""
    from scipy import sparse

    if sparse.issparse(matrices):
        shape = sparse.coo_array(matrices).shape
        if len(shape) != 2 or 0 in shape or shape[0] % shape[1]:
            raise InputError(f"{name} must have shape [S·A, S], not {list(shape)}")
        limits.check_table(shape[1], shape[0] // shape[1], 1)
        return sparse.csr_array(matrices, copy=True)
    blocks = [
        block if sparse.issparse(block) else checks.numbers(name, block)
        for block in (matrices if isinstance(matrices, Iterable) else [])
    ]
    shapes = sorted({block.shape for block in blocks})
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
        raise InputError(
            f"{name} must be one sparse [S·A, S] matrix, or a list of one [S, S] matrix per "
            f"action; the shapes given are {shapes[:5]}"
        )
    states, actions = shapes[0][0], len(blocks)
    limits.check_table(states, actions, 1)
    stacked = sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return stacked[np.arange(states * actions).reshape(actions, states).T.ravel()]
