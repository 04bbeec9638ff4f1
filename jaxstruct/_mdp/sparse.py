"""Successor lists from outcomes given one by one, as sparse matrices hold them."""

from typing import Any

import numpy as np

from jaxstruct._core.checks import InputError, numbers, table_size


def padded(pairs: np.ndarray, shape: tuple[int, int], *columns: np.ndarray) -> list[np.ndarray]:
    """Lay each column out as [S, A, W], given the flat index of each entry's pair."""
    table_size(*shape, 1)
    lengths = np.bincount(pairs, minlength=shape[0] * shape[1])
    width = max(1, int(lengths.max()))
    table_size(*shape, width)
    order = np.argsort(pairs, kind="stable")
    slots = np.arange(pairs.size) - (lengths.cumsum() - lengths)[pairs[order]]
    tables = [np.zeros((lengths.size, width), column.dtype) for column in columns]
    for table, column in zip(tables, columns, strict=True):
        table[pairs[order], slots] = column[order]
    return [table.reshape(*shape, width) for table in tables]


def successor_lists(transitions: Any, rewards: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """The arguments of `MDP.from_successors` for those of `MDP.from_sparse`."""
    from scipy import sparse

    matrix = _by_pair("transitions", transitions)
    shape = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
    entries = sparse.coo_array(matrix)
    entries.eliminate_zeros()
    columns = [entries.col, entries.data]
    if sparse.issparse(rewards) and rewards.shape == shape != matrix.shape:
        rewards = rewards.toarray()
    elif sparse.issparse(rewards) or (
        np.iterable(rewards) and any(np.ndim(x) == 2 for x in rewards)
    ):
        paid = _by_pair("rewards", rewards)
        if paid.shape != matrix.shape:
            raise InputError("rewards by transition must have the shape of the transitions")
        columns.append(np.asarray(paid[entries.row, entries.col]))
    successors, probabilities, *by_outcome = padded(entries.row, shape, *columns)
    return successors, probabilities, by_outcome[0] if by_outcome else rewards


def _by_pair(name: str, matrices: Any) -> Any:
    """One [S·A, S] matrix of our own, whose row s·A + a is the pair (s, a)."""
    from scipy import sparse

    if sparse.issparse(matrices):
        if matrices.ndim != 2 or 0 in matrices.shape or matrices.shape[0] % matrices.shape[1]:
            raise InputError(f"{name} must have shape [S·A, S], not {list(matrices.shape)}")
        table_size(matrices.shape[1], matrices.shape[0] // matrices.shape[1], 1)
        return sparse.csr_array(matrices, copy=True)
    blocks = [
        block if sparse.issparse(block) else numbers(name, block)
        for block in (matrices if np.iterable(matrices) else [])
    ]
    shapes = sorted({block.shape for block in blocks})
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
        raise InputError(
            f"{name} must be one sparse [S·A, S] matrix, or a list of one [S, S] matrix per "
            f"action; the shapes given are {shapes[:5]}"
        )
    states, actions = shapes[0][0], len(blocks)
    table_size(states, actions, 1)
    stacked = sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return stacked[np.arange(states * actions).reshape(actions, states).T.ravel()]
