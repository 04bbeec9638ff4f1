"""The experiments behind docs/results.md. Run each as `python -m experiments.NAME`.

A script rewrites its tables in docs/tables and its pictures in docs/figures, and its docstring,
which `--help` prints, gives their method. It keeps its studies' runs under `--out`, so an
interrupted script goes on where it stopped.

The committed tables are from jax 0.12 in float32. Unless a script or its study file says
otherwise, the seed is 0, δ = 0.05 and α = 4. These columns mean the same in every table:

- `mean`, `se`, `median` and `p95`: the mean over runs, its standard error, the median and the 95th
  percentile.
- `reference`, `reference_se` and `z`: the mean and standard error that an independent scalar C
  program found, and our distance from it in combined standard errors. Those programs share no code
  with the package, and are not in this repository.
- `lost_true_mdp`: the share of runs in which some episode's confidence set lacked the true MDP. It
  is empty for a learner that has no confidence set.
"""
