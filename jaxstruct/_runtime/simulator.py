"""Makes one run or a batch of runs of any family, from its function for a single run."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core import checks, limits, random
from jaxstruct._runtime.batch import Lane, Work, check_results, is_parallel
from jaxstruct._runtime.lanes import lanewise, not_differentiable, on_accelerator
from jaxstruct._runtime.status import raise_for

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Job(NamedTuple):
    """The checked arguments of a family's function for a single run."""

    key: Array
    environment: Any
    algorithm: Any
    request: Any  # what to record; its `times` are the checkpoints

    def signature(self) -> tuple[Any, ...]:
        """Return a value that is equal for jobs that share a program and their checkpoints."""
        leaves, tree = jax.tree.flatten(self)
        return tree, *map(jax.typeof, leaves), np.asarray(self.request.times).tobytes()


class Simulator:
    """Runs a family's jobs with `run`, which maps a `Job`'s fields to results with a `status`.

    `result_bytes` estimates the size of
    one run's results, and `refusal` is the message for an attempt to differentiate a run.
    `cpu_options` are XLA's options for a batch on a CPU.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        *,
        result_bytes: Callable[[Job], int],
        refusal: str,
        cpu_options: dict[str, Any] | None = None,
    ) -> None:
        self._run, self._refusal = run, refusal
        self._versions: dict[str, Simulator] = {}
        self._sequential = lanewise(run, refusal)
        self._parallel = not_differentiable(run, refusal)
        self._result_bytes, self._cpu_options = result_bytes, cpu_options

    def trace(self, job: Job) -> Any:
        """Return the jaxpr of a run as the algorithm's code now is, whatever JAX has cached."""
        return jax.make_jaxpr(lambda job: self._run(*job))(job)

    def for_program(self, name: str) -> "Simulator":
        """Return a simulator with caches of its own for each name.

        JAX's caches know a function by its identity, and miss a change in what it refers to.
        """
        if name not in self._versions:
            options: dict = {"result_bytes": self._result_bytes, "cpu_options": self._cpu_options}
            self._versions[name] = Simulator(self._run, refusal=self._refusal, **options)
        return self._versions[name]

    def program(self, parallel: bool) -> Callable[..., Any]:
        return self._parallel if parallel else self._sequential

    def work(self, job: Job, schedule: str) -> Work:
        parallel = is_parallel(schedule)
        options = None if on_accelerator() else self._cpu_options
        return Work(_seeded(self.program(parallel)), job, parallel, options)

    def joint_work(self, jobs: Sequence[Job], owners: np.ndarray, runs: np.ndarray) -> Work:
        """Vectorise jobs with one `signature`. Lane i is run `runs[i]` of `jobs[owners[i]]`."""
        leaves = zip(*(jax.tree.leaves(job) for job in jobs), strict=True)
        stacks = [jnp.stack(own) if _differ(own) else None for own in leaves]
        shared = jobs[0], stacks, jnp.asarray(owners, jnp.int32), jnp.asarray(runs, jnp.int32)
        return Work(_picked(self._parallel), shared, parallel=True)

    def run_one(self, job: Job) -> Any:
        check_results(self._result_bytes(job))
        run = self._sequential(*job)
        raise_for(run.status)
        return run

    def run_many(
        self, job: Job, runs: int, schedule: str, progress: Callable[[int], object] | None
    ) -> Any:
        runs = checks.whole_number("runs", runs, 1, limits.RUNS)
        check_results(runs * self._result_bytes(job))
        return self.work(job, schedule).run(runs, progress)

    def entry_points(
        self,
        make_job: Callable[Arguments, Job],
        finish: Callable[[Job, Result], Result] = lambda job, run: run,
        check: Callable[[Job, int | None], None] = lambda job, runs: None,
    ) -> tuple[Callable[Arguments, Result], Callable[..., Result]]:
        """Return a family's `simulate` and `simulate_many`.

        Both take the arguments of `make_job`, whose docstring is that of `simulate`.

        Args:
            finish: Completes the results on the host.
            check: Is given the job and the number of runs, or None for `simulate`, beforehand.
        """

        def simulate(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
            job = make_job(*args, **options)
            check(job, None)
            return finish(job, self.run_one(job))

        def simulate_many(
            *args: object,
            runs: int,
            schedule: str = "auto",
            progress: Callable[[int], object] | None = None,
            **options: object,
        ) -> Result:
            """Make `runs` independent runs, on every usable CPU core or on an accelerator.

            Run i is `simulate(jax.random.fold_in(key, i), ...)`, and every field of the result has
            a leading axis of runs, as from `jax.vmap`. Under `jit` or `vmap` it is such a `vmap`,
            which uses one core and reports no progress. The other arguments are `simulate`'s.

            Args:
                schedule: "sequential" makes runs one after another on each core, and "parallel"
                    advances them all at once; "auto" is sequential on a CPU only.
                progress: Called with the number of runs just finished, like `tqdm`'s `update`.
            """
            job = untyped_make_job(*args, **options)
            runs = checks.whole_number("runs", runs, 1, limits.RUNS)
            check(job, runs)
            return finish(job, self.run_many(job, runs, schedule, progress))

        untyped_make_job: Callable[..., Job] = make_job
        own = list(inspect.signature(make_job).parameters.values())
        more = list(inspect.signature(simulate_many).parameters.values())[1:-1]
        many = sorted(more + own, key=lambda parameter: parameter.kind)
        simulate.__doc__ = make_job.__doc__
        for function, parameters in ((simulate, own), (simulate_many, many)):
            function.__module__, function.__qualname__ = make_job.__module__, function.__name__
            vars(function)["__signature__"] = inspect.Signature(parameters)
        return simulate, simulate_many


@functools.cache  # so that JAX sees the same function again, and reuses its compiled program
def _seeded(run: Callable[..., Any]) -> Lane:
    """Run i of a job uses child i of the job's key, and its own part of the request, if any."""

    def lane(index: Array, job: Job) -> Any:
        own = job.request.of_run(index) if hasattr(job.request, "of_run") else job.request
        return run(random.child(job.key, index), job.environment, job.algorithm, own)

    return jax.jit(lane)


def _differ(leaves: Sequence[Any]) -> bool:
    return any(leaf is not leaves[0] and not np.all(leaf == leaves[0]) for leaf in leaves)


@functools.cache
def _picked(run: Callable[..., Any]) -> Lane:
    """Only the leaves that differ between jobs are looked up; the others stay shared."""

    def lane(index: Array, shared: Any) -> Any:
        first, stacks, owners, runs = shared
        leaves, tree = jax.tree.flatten(first)
        pairs = zip(leaves, stacks, strict=True)
        own = [leaf if stack is None else stack[owners[index]] for leaf, stack in pairs]
        return _seeded(run)(runs[index], jax.tree.unflatten(tree, own))

    return lane
