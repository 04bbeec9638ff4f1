"""Check the final regret of the thesis's learners and of PSRL against an independent C program.

reference-regret.csv has 200 runs for each setting of reference.toml, with the states and actions in
their own order and relabelled at random. The C program always relabels, and made 100 to 500 runs.
`lost_true_mdp` is over both of our sets of runs. Regret here is heavy-tailed, so use at least 200
runs before calling a gap real.

Exits non-zero if a mean is more than four combined standard errors from its reference.
"""

from experiments.common import References, estimate, lost_true_mdp, parse_out, study, write_table

# By learner, the mean and its standard error in each setting.
REGRET: dict[str, list] = {
    "ucrl2-l": [(61486, 284), (417866, 761), (90724, 458), (7724, 10)],
    "c-ucrl-known": [(16659, 454), (54587, 2010), (26889, 846), (1060, 4)],
    "c-ucrl-classes": [(58724, 1995), (365060, 5584), (65664, 3139), (1851, 23)],
    "c-ucrl": [(4747, 183), (61709, 3298), (52116, 823), (1129, 8)],
    "c-ucrl, weighted radius": [(61886, 2075), (395790, 4475), (125189, 4013), (6288, 57)],
    "ucrl2-l, radii × 0.2": [(4230, 32), (30986, 199), (5238, 42), (786, 2)],
    "psrl": [(7106, 974), (33035, 3294), (1969, 35), (345, 2)],
    "psrl, growth 0.25": [(1953, 508), None, (1609, 44), (298, 3)],
    "c-psrl-known": [(459, 21), (2063, 94), (690, 40), (23, 2)],
}


def main() -> None:
    final = study("reference", parse_out(__doc__)).isel(time=-1)
    references, rows = References(), []
    for column, env in enumerate(final["env"].values):
        for learner, figures in REGRET.items():
            if figures[column] is None:
                continue
            runs = final.sel(env=env, learner=learner)
            for relabel in (False, True):
                regret = runs["regret"].sel(relabel=relabel)
                row = {"env": env, "learner": learner, "relabelled": relabel} | estimate(regret)
                rows.append(row | references.compare(regret, figures[column]) | lost_true_mdp(runs))
    write_table("reference-regret", rows)
    references.exit_if_far()


if __name__ == "__main__":
    main()
