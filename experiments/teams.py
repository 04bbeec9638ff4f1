"""Teams beside an independent C program, and against their size and their communication.

teams.csv has the final pseudo-regret of 8 agents together, in 100 runs. Each agent takes 5·10⁴
steps on ergodic RiverSwim-25, or 10⁵ on SixArms. `types` is the number of different MDPs that they
face, which `teams.swapped` draws afresh in each run. `rounds` and `numbers_sent` are the means of
the rounds of communication and of the numbers sent in them.

On SixArms two types can differ in a rare transition alone, and a few runs of learned sharing find
that out late. In 1,000 runs on jax 0.10 the mean was 16,971 ± 148 and the worst 86,857, but none
was stuck: none had any pseudo-regret in its last 10⁴ steps.

The pictures are for two types of frontier agents on the RiverSwim, with 20 runs of 2·10⁴ steps. In
team-messages.png, 8 agents talk every 30 to 20,000 steps.

Exits non-zero if a mean is more than four combined standard errors from its reference.
"""

from pathlib import Path

import numpy as np

import jaxstruct as js
from experiments.common import References, Row, estimate, parse_out, write_figure, write_table

REFERENCE = {  # by member, number of types and sharing: the mean and its standard error
    ("ucrl2-l", 1, "none"): (286_814, 1_125),
    ("ucrl2-l", 1, "all"): (58_984, 279),
    ("c-ucrl-known", 1, "all"): (26_969, 973),
    ("frontier", 1, "all"): (1_077, 9),
    ("frontier", 2, "none"): (7_202, 31),
    ("frontier", 2, "all"): (99_102, 8_570),
    ("frontier", 2, "oracle"): (2_015, 12),
    ("frontier", 2, "learned"): (2_746, 19),
    ("frontier", 8, "learned"): (7_289, 34),
}
RIVER = {"env": "ergodic-riverswim-25", "member": "frontier", "horizon": 50_000, "runs": 100}


def row(setting: dict[str, object], out: Path, references: References) -> Row:
    names = {key: setting[key] for key in ("env", "member", "types", "sharing")}
    data = js.sweep(setting, out / "-".join(map(str, names.values())))
    final = data["pseudo_regret"].isel(time=-1)
    quantiles = {"median": 0.5, "p95": 0.95, "worst": 1}
    found = names | estimate(final)
    found |= {name: f"{np.quantile(final, share):.0f}" for name, share in quantiles.items()}
    found |= {name: f"{data[name].mean():.0f}" for name in ("rounds", "numbers_sent")}
    if setting["env"] == RIVER["env"]:
        reference = REFERENCE[setting["member"], setting["types"], setting["sharing"]]
        found |= references.compare(final, reference)
    return found


def figures(out: Path) -> None:
    study = RIVER | {"horizon": 20_000, "types": 2, "runs": 20}
    sizes = {"agents": [2, 4, 8, 16], "sharing": ["none", "oracle", "learned"]}
    data = js.sweep(study | sizes, out / "size")
    write_figure("team-size", js.plots.against(data, "agents", measure="pseudo_regret"))
    periods = {"period": [30, 100, 300, 1000, 3000, 20_000], "sharing": ["oracle", "learned"]}
    data = js.sweep(study | periods, out / "period")
    write_figure("team-messages", js.plots.against(data, "numbers_sent", measure="pseudo_regret"))


def main() -> None:
    out, references = parse_out(__doc__) / "teams", References()
    compared = [
        RIVER | {"member": member, "types": types, "sharing": sharing}
        for member, types, sharing in REFERENCE
    ]
    six_arms = RIVER | {"env": "six-arms", "types": 2, "horizon": 100_000}
    compared += [six_arms | {"sharing": sharing} for sharing in ("none", "oracle", "learned")]
    write_table("teams", [row(setting, out, references) for setting in compared])
    figures(out)
    references.exit_if_far()


if __name__ == "__main__":
    main()
