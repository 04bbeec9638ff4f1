"""The mean final regret that an independent scalar C program finds, to check ours against."""

FIRST_SETTING = "ergodic-riverswim-25", 200_000  # experiments/reference.toml lists all four
# By learner: the number of runs, and in each setting the mean and its standard error.
REGRET: dict[str, tuple[int, list]] = {
    "ucrl2-l": (500, [(61486, 284), (417866, 761), (90724, 458), (7724, 10)]),
    "c-ucrl-known": (500, [(16659, 454), (54587, 2010), (26889, 846), (1060, 4)]),
    "c-ucrl-classes": (200, [(58724, 1995), (365060, 5584), (65664, 3139), (1851, 23)]),
    "c-ucrl": (500, [(4747, 183), (61709, 3298), (52116, 823), (1129, 8)]),
    "c-ucrl, weighted radius": (100, [(61886, 2075), (395790, 4475), (125189, 4013), (6288, 57)]),
    "ucrl2-l, radii × 0.2": (500, [(4230, 32), (30986, 199), (5238, 42), (786, 2)]),
    "psrl": (500, [(7106, 974), (33035, 3294), (1969, 35), (345, 2)]),
    "psrl, growth 0.25": (200, [(1953, 508), None, (1609, 44), (298, 3)]),
    "c-psrl-known": (500, [(459, 21), (2063, 94), (690, 40), (23, 2)]),
}
PSRL_MEDIAN = 1641  # in the first setting, where a few runs make most of its mean
