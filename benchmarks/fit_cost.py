"""The time and peak memory of `colme.fit` on 10⁵ agents and 10⁷ rows."""

import resource
from functools import partial

import numpy as np
import pandas

from benchmarks.common import seconds, show
from jaxstruct import colme

AGENTS, ROWS = 10**5, 10**7


def main() -> None:
    rng = np.random.default_rng(0)
    means = rng.choice([0.0, 0.5, 3.0], AGENTS) + rng.normal(0, 0.05, AGENTS)
    owners = (AGENTS * rng.random(ROWS) ** 2).astype(np.int32)  # from about 50 samples to 30,000
    names = pandas.Index([f"agent {number}" for number in range(AGENTS)])
    table = pandas.DataFrame({"agent": names[owners], "value": rng.normal(means[owners])})
    plain = seconds(lambda: table.groupby("agent")["value"].mean().size)
    fit, rows = partial(colme.fit, table, "agent", "value"), []
    for name, work in (("fit", fit), ("without its check", partial(fit, check=False))):
        took = seconds(lambda work=work: work().size)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        rows.append([name, f"{took:.0f}", f"{took / plain:.0f}", f"{peak:.2f}"])
    show(rows, ["Call", "Seconds", "× group means", "Peak GB of the process"])


if __name__ == "__main__":
    main()
