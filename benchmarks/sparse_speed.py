"""`ucrl2-l` and `c-ucrl-known` on one core, beside the sparse C program `sparse.c`."""

import json
import statistics
import subprocess
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxstruct as js
from benchmarks.common import compile_c, seconds, show, side_by_side, start
from benchmarks.regret_speed import ENVIRONMENTS
from jaxstruct._io.environments import environment

STEPS = 20_000_000  # for each timing, as in the README's job


def as_text(mdp: js.MDP, classes: np.ndarray) -> str:
    """Return the model in the form that the C program reads."""
    profiles = js.sort_profiles(jax.random.key(0), mdp)
    entries = np.stack([profiles.states, profiles.probabilities], -1).reshape(classes.size, -1)
    pairs = np.column_stack([np.ravel(classes), np.ravel(mdp.rewards), entries])
    numbers = [*profiles.states.shape, mdp.start, js.solve(mdp).gain, *pairs.ravel()]
    return " ".join(f"{float(number):.9g}" for number in numbers)


def compare(program: Path, env: str, known: bool, repeats: int) -> tuple[float, list[str]]:
    mdp, horizon = environment(env)(), ENVIRONMENTS[env][2]
    learner, runs = js.c_ucrl_known() if known else js.ucrl2_l(), STEPS // horizon
    model = as_text(mdp, js.exact_classes(mdp) if known else np.arange(mdp.rewards.size))
    work = partial(js.simulate_many, jax.random.key(0), mdp, learner, horizon, runs=runs)

    def in_c() -> dict[str, float]:
        command = [program, str(horizon), str(runs)]
        return json.loads(subprocess.check_output(command, input=model, text=True))

    regret, theirs = np.asarray(work().regret[:, -1]), in_c()
    error = np.hypot(theirs["se"], regret.std() / np.sqrt(runs))
    assert abs(regret.mean() - theirs["regret"]) <= 4 * error + 1, "the programs disagree"
    clocks = [partial(seconds, work), lambda: STEPS / in_c()["steps_per_s"]]
    ours, theirs = (STEPS / 1e6 / time for time in side_by_side(clocks, repeats))
    name = "c-ucrl-known" if known else "ucrl2-l"
    return ours / theirs, [env, name, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"]


def main() -> None:
    args, program = start(__doc__), compile_c(Path(__file__).with_name("sparse.c"))
    cells = [(env, known) for env in ENVIRONMENTS for known in (False, True)]
    ratios, rows = zip(*(compare(program, *cell, args.repeats) for cell in cells), strict=True)
    show(list(rows), ["Environment", "Learner", "M steps/s", "In C", "× C"])
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
