"""Goes on from a stored state, once it is sure that the state is of this run."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core import InputError, PyTree, checks, limits, random
from jaxstruct._core.identity import identity, libraries
from jaxstruct._mdp.engine.decisions import STEPPING
from jaxstruct._mdp.engine.results import Run, Snapshot
from jaxstruct._mdp.engine.state import Progress, Setting, State
from jaxstruct._mdp.simulation import snapshots
from jaxstruct._mdp.simulation.observers import Curves, Rows
from jaxstruct._runtime import Status

_OTHER_RUN = "resume is from a run with another MDP, learner, counts, precision or options"


class Start(PyTree):
    """What a run goes on from. One at time 0 stands for a fresh run.

    For a batch it has a leading axis, and `runs` holds its rows' run numbers, rising.
    """

    stored: State | Progress | Snapshot  # a study knows by itself which run a `Progress` is of
    runs: Array | None = None

    def of_run(self, number: Array) -> "Start":
        if self.runs is None:
            return self
        row = jnp.searchsorted(self.runs, number, method="scan_unrolled")
        return Start(stored=jax.tree.map(lambda x: x[row], self.stored))


def checked_start(resume: Run | State | Snapshot, times: Array) -> tuple[Start, np.ndarray]:
    """Check `resume=`. Return its start, and its checkpoints and then the later `times`."""
    stored = resume.state if isinstance(resume, Run) else resume
    if isinstance(stored, State):
        earlier, stored = stored.checkpoints, dataclasses.replace(stored, checkpoints=())
    elif isinstance(stored, Snapshot):
        earlier, stored = stored.times, dataclasses.replace(stored, times=())
    else:
        raise InputError("resume must be a state, or a run that was made with resumable=True")
    done = max([*earlier, 0 if checks.is_traced(stored.time) else int(np.max(stored.time))])
    later = np.asarray(times)
    if later[-1] < done:
        raise InputError(f"the horizon counts all steps, and {done:,} have been taken already")
    if later[-1] == done and done not in earlier:
        raise InputError(f"the horizon must be past the {done:,} steps that have been taken")
    joined = np.array([*earlier, *later[later > done]], np.int32)
    checks.within_limit("the number of checkpoints", joined.size, limits.CHECKPOINTS)
    runs = jnp.arange(len(stored.time), dtype=jnp.int32) if stored.time.ndim else None
    return Start(stored=stored, runs=runs), joined


def _inputs(setting: Setting, with_curves: bool) -> tuple[list[Array], str]:
    """Return the arrays that a run depends on, and the identity of their types and of its code.

    The horizon and the checkpoints are left out, as those may change.
    """
    inputs = [setting.key, setting.truth.mdp, setting.offset, setting.back, setting.logged]
    measures = None
    if with_curves and isinstance(curves := setting.observers["curves"], Curves):
        inputs, measures = [*inputs, curves.discount, curves.epsilon], curves.measures
    given = random.without_keys((inputs, setting.learner))
    return jax.tree.leaves(given), identity(jax.tree.map(lambda _: 0, given), measures)


def made_by(setting: Setting) -> tuple[str, str]:
    """Identify a run's code as it is now. A pickled state holds only the names of its classes."""
    return libraries(), _inputs(setting, with_curves=True)[1]


def _is_same_run(fresh: State, stored: State) -> Array:
    """Refuse a state of other code or shapes. Return whether the two runs' values agree."""
    with_curves = "curves" in stored.setting.observers
    (ours, our_code), (theirs, their_code) = (
        _inputs(state.setting, with_curves) for state in (fresh, stored)
    )
    if stored.made_by is not None and stored.made_by[0] == libraries():
        their_code = stored.made_by[1]
    if our_code != their_code or list(map(jnp.shape, ours)) != list(map(jnp.shape, theirs)):
        raise InputError(_OTHER_RUN)
    pairs = zip(ours, theirs, strict=True)
    return jnp.stack([jnp.array_equal(x, y, equal_nan=True) for x, y in pairs]).all()


def resumed(fresh: State, start: Start, times: Array) -> State:
    """Return the state of a fresh run with the progress of a stored one."""
    stored, new, is_same = start.stored, fresh.progress, jnp.bool_(True)
    if isinstance(stored, State):
        is_same, stored = _is_same_run(fresh, stored), stored.progress
    elif isinstance(stored, Snapshot):
        key = random.child(random.from_words(fresh.setting.key), STEPPING)
        is_same = stored.stamp == snapshots.stamp(key, fresh.setting.truth.mdp)
        is_same &= fresh.setting.logged is None
        if (upgraded := snapshots.upgraded(stored, new)) is None:
            raise InputError(_OTHER_RUN)
        stored = upgraded

    rows = stored.notes.get("curves", jax.tree.map(lambda x: x.ravel()[:0], new.notes["curves"]))
    assert isinstance(rows, Rows)
    passed = (times <= stored.trajectory.time).sum(dtype=jnp.int32)
    is_same &= passed <= len(rows.curves)  # or a checkpoint has gone by unrecorded
    stored = stored._replace(notes=stored.notes | {"curves": rows._replace(passed=passed)})
    growing = [name for name in ("curves", "trace") if name in new.notes]
    if _form(stored, growing) != _form(new, growing):
        raise InputError(_OTHER_RUN)

    def chosen(blank: Array, kept: Array) -> Array:
        if blank.shape != kept.shape:  # a longer run has more rows
            kept = blank.at[: len(kept)].set(kept[: len(blank)]) if kept.size else blank
        return jnp.where(stored.trajectory.time > 0, kept, blank)

    leaves = map(chosen, jax.tree.leaves(new), jax.tree.leaves(stored))
    progress = jax.tree.unflatten(jax.tree.structure(new), leaves)
    status = jnp.where(is_same, progress.status, int(Status.INVALID_RESUME))
    status = jnp.where(new.status == Status.OK, status, new.status)
    return dataclasses.replace(fresh, progress=progress._replace(status=status))


def _form(progress: Progress, growing: Sequence[str]) -> list[object]:
    """Return the names of a state's notes, and its arrays' types but for the lengths of rows."""
    notes = {name: note for name, note in progress.notes.items() if name not in growing}
    fixed = [(x.shape, x.dtype) for x in jax.tree.leaves(progress._replace(notes=notes))]
    rows, structure = jax.tree.flatten([progress.notes.get(name) for name in growing])
    return [sorted(notes), fixed, structure, [x.dtype for x in rows]]
