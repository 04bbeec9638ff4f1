"""Makes one run or a batch of runs of any family, from its function for a single run."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core import checks, devices, limits, random
from jaxstruct._core.identity import identity
from jaxstruct._runtime.batch import Lane, Options, Result, Work, check_results, is_parallel
from jaxstruct._runtime.lanes import lanewise, not_differentiable
from jaxstruct._runtime.results import Results, with_origin
from jaxstruct._runtime.status import raise_for

Arguments = ParamSpec("Arguments")
# Below so many runs, a GPU's kernel launches for each step cost more than all the runs' steps do
# on a CPU.
FEW_STEPWISE_RUNS = 1024


class Job(NamedTuple):
    """The checked arguments of a family's function for a single run.

    Each family has types of its own for the last three, and only that family reads them.
    """

    key: Array
    environment: Any
    algorithm: Any
    request: Any  # what to record; its `times` are the checkpoints

    def signature(self) -> tuple[object, ...]:
        """Return a value that is equal for jobs that share a program and their checkpoints."""
        leaves, tree = jax.tree.flatten(self)
        return tree, *map(jax.typeof, leaves), np.asarray(self.request.times).tobytes()

    def horizons(self) -> tuple[Array, ...]:
        """Return the leaves that say how long the run is."""
        return tuple(jax.tree.leaves([self.request.times, getattr(self.request, "until", None)]))


class _Jobs(NamedTuple):
    """Several jobs of one signature. Lane i is run `runs[i]` of job `owners[i]`."""

    first: Job
    stacks: list[Array | None]  # each leaf of all the jobs, unless they share it
    owners: Array
    runs: Array


class Simulator(Generic[Result]):
    """Runs a family's jobs with `run`, which maps a `Job`'s fields to results with a `status`.

    Args:
        result_bytes: Estimates the size of one run's results.
        refusal: The message for an attempt to differentiate a run.
        is_narrow: Whether so many runs of a job are too little work at a time for a GPU.
        cpu_options: XLA's options for a batch on a CPU.
    """

    def __init__(
        self,
        run: Callable[..., Result],
        *,
        result_bytes: Callable[[Job], int],
        refusal: str,
        is_narrow: Callable[[Job, int], bool] = lambda job, runs: runs == 1,
        cpu_options: Options | None = None,
    ) -> None:
        self._run, self._refusal, self._result_bytes = run, refusal, result_bytes
        self._is_narrow, self._cpu_options = is_narrow, cpu_options
        self._versions: dict[str, Simulator[Result]] = {}
        self._sequential = lanewise(run, refusal)
        self._parallel = not_differentiable(run, refusal)

    def for_current_code(self, job: Job) -> "tuple[str, Simulator[Result]]":
        """Return the identity of a job's program as the algorithm's code now is, and its simulator.

        JAX's caches know a function by its identity, and miss a change in what it refers to. So
        each program has a simulator with caches of its own, which begin with the trace made here.
        """
        run = jax.jit(lambda *fields: self._run(*fields), inline=True)
        name = identity(run.trace(*job).jaxpr)
        if name not in self._versions:
            self._versions[name] = Simulator(
                run,
                result_bytes=self._result_bytes,
                refusal=self._refusal,
                is_narrow=self._is_narrow,
                cpu_options=self._cpu_options,
            )
        return name, self._versions[name]

    def program(self, parallel: bool) -> Callable[..., Result]:
        return self._parallel if parallel else self._sequential

    def placement(self, jobs: Sequence[Job], runs: int, schedule: str) -> devices.Placement:
        """Return a context that moves so many runs in all to the CPU, if they are faster there."""
        if schedule == "parallel" or not all(self._is_narrow(job, runs) for job in jobs):
            return contextlib.nullcontext()
        return devices.on_host_unless_chosen(jobs)

    def work(self, job: Job, schedule: str) -> Work[Job, Result]:
        parallel = is_parallel(schedule)
        options = None if devices.on_accelerator() else self._cpu_options
        return Work(_seeded(self.program(parallel)), job, parallel, job.horizons(), options)

    def joint_work(
        self, jobs: Sequence[Job], owners: np.ndarray, runs: np.ndarray
    ) -> Work[_Jobs, Result]:
        """Vectorise jobs with one `signature`. Lane i is run `runs[i]` of `jobs[owners[i]]`."""
        leaves = zip(*(jax.tree.leaves(job) for job in jobs), strict=True)
        stacks = [jnp.stack(own) if _differ(own) else None for own in leaves]
        shared = _Jobs(
            jobs[0], stacks, jnp.asarray(owners, jnp.int32), jnp.asarray(runs, jnp.int32)
        )
        return Work(_picked(self._parallel), shared, True, jobs[0].horizons())

    def run_one(self, job: Job) -> Result:
        check_results(self._result_bytes(job))
        with self.placement([job], 1, "auto"):
            run = self._sequential(*job)
        raise_for(run.status)
        return run

    def run_many(
        self, job: Job, runs: int, schedule: str, progress: Callable[[int], object] | None
    ) -> Result:
        check_results(runs * self._result_bytes(job))
        with self.placement([job], runs, schedule):
            return self.work(job, schedule).run(runs, progress)

    def entry_points(
        self,
        make_job: Callable[Arguments, Job],
        finish: Callable[[Job, Result], Result] = lambda job, run: run,
        check: Callable[[Job, int | None], None] = lambda job, runs: None,
        constants: Callable[[Job], Mapping[str, float]] = lambda job: {},
    ) -> tuple[Callable[Arguments, Result], Callable[..., Result]]:
        """Return a family's `simulate` and `simulate_many`.

        Both take the arguments of `make_job`, whose docstring is that of `simulate`.

        Args:
            finish: Completes the results on the host.
            check: Is given the job and the number of runs, or None for `simulate`, beforehand.
            constants: The numbers that a study stores beside a job's runs.
        """

        def finished(job: Job, run: Result) -> Result:
            run = finish(job, run)
            if not isinstance(run, Results) or checks.is_traced(job, run):
                return run
            return with_origin(run, job.algorithm, constants(job))

        def simulate(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
            job = make_job(*args, **options)
            check(job, None)
            return finished(job, self.run_one(job))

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

            Ctrl-C ends it at once. The runs in progress, one on each core, finish in the
            background and are discarded.

            **The parallel schedule in an MDP** computes a block of up to 4,096 steps together, by
            composing each step's map from state to next state. A block is shorter for more runs
            or states; once their product passes a million, it is 16 steps, one after another. Step
            learners, policies of probabilities and episodic MDPs always take their steps in turn.
            A run whose episode has ended waits until two thirds of the runs are waiting, and then
            they plan together. Value iteration tests for convergence once in 8 sweeps, or 32 for
            PSRL, and keeps the first sweep that passed.

            **Memory on a GPU.** JAX reserves 75% of it, unless `XLA_PYTHON_CLIENT_PREALLOCATE` is
            false; `XLA_PYTHON_CLIENT_MEM_FRACTION` sets that share. A batch is split into chunks
            of at most 16,384 runs that need at most half of the share. Compiling allocates a
            program's buffers, so a batch with large tables is first compiled narrow, to learn its
            size.

            **Trials on a GPU.** A batch first runs a few short horizons, for about two seconds at
            most, to foresee its time. A chunk that would take over two minutes is narrowed towards
            one minute, but not below 1,024 runs, so that a study saves and shows progress.

            **CUDA graphs.** By default the host tests the condition of every loop. A batch that is
            foreseen to take over twice as long as compiling does is compiled again as one CUDA
            graph, which is used only if it gives exactly the trial's results, and sooner. Loops in
            graphs need CUDA 12.3. For a `jit` of your own, set the compiler option
            `xla_gpu_enable_command_buffer` to
            `"FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION"`.

            Args:
                schedule: "sequential" makes runs one after another on each core, and "parallel"
                    advances them all at once; "auto" is sequential on a CPU only.
                progress: Called with the number of runs just finished, like `tqdm`'s `update`.
            """
            job = untyped_make_job(*args, **options)
            runs = checks.whole_number("runs", runs, 1, limits.RUNS)
            check(job, runs)
            return finished(job, self.run_many(job, runs, schedule, progress))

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
def _seeded(run: Callable[..., Result]) -> Lane[Job, Result]:
    """Run i of a job uses child i of the job's key, and its own part of the request, if any."""

    def lane(index: Array, job: Job) -> Result:
        own = job.request.of_run(index) if hasattr(job.request, "of_run") else job.request
        return run(random.child(job.key, index), job.environment, job.algorithm, own)

    return jax.jit(lane)


def _differ(leaves: Sequence[Array]) -> bool:
    return any(leaf is not leaves[0] and not np.all(leaf == leaves[0]) for leaf in leaves)


@functools.cache
def _picked(run: Callable[..., Result]) -> Lane[_Jobs, Result]:
    """Only the leaves that differ between jobs are looked up; the others stay shared."""

    def lane(index: Array, shared: _Jobs) -> Result:
        first, stacks, owners, runs = shared
        leaves, tree = jax.tree.flatten(first)
        pairs = zip(leaves, stacks, strict=True)
        own = [leaf if stack is None else stack[owners[index]] for leaf, stack in pairs]
        return _seeded(run)(runs[index], jax.tree.unflatten(tree, own))

    return lane
