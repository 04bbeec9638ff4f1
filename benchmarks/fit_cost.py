"""The time and peak memory of `colme.fit` on 200 agents, and on 10⁵ with 10⁷ rows."""

import argparse
import resource
from functools import partial

import numpy as np
import pandas

from benchmarks.common import seconds, show
from jaxstruct import colme

SAMPLERS = {
    "normal": lambda rng, means: rng.normal(means - 0.5, 0.2),
    "binomial": lambda rng, means: rng.binomial(1, means),
    "poisson": lambda rng, means: rng.poisson(means),
    "gamma": lambda rng, means: rng.exponential(means),
}


def table_of(family: str, agents: int) -> pandas.DataFrame:
    """Return 100 rows for each agent on average, and at least about half of that."""
    rng = np.random.default_rng(0)
    means = rng.choice([0.1, 0.2, 0.7], agents) + rng.uniform(0, 0.02, agents)
    owners = (agents * rng.random(100 * agents) ** 2).astype(np.int32)
    names = pandas.Index([f"agent {number}" for number in range(agents)])
    return pandas.DataFrame({"agent": names[owners], "value": SAMPLERS[family](rng, means[owners])})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=SAMPLERS, default="normal")
    family, rows = parser.parse_args().family, []
    for agents in (200, 10**5):
        table = table_of(family, agents)
        plain = seconds(lambda table=table: table.groupby("agent")["value"].mean().size)
        for check in (True, False):
            fit = partial(colme.fit, table, "agent", "value", check=check)
            took = seconds(lambda fit=fit: fit().size)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            rows.append([f"{agents:,}", check, f"{took:.2f}", f"{took / plain:.0f}", f"{peak:.2f}"])
    show(rows, ["Agents", "Check", "Seconds", "× group means", "Peak GB of the process"])


if __name__ == "__main__":
    main()
