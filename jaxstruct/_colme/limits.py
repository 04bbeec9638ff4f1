"""Size limits of mean estimation. Each is checked before anything of that size is allocated."""

DENSE_AGENTS = 5_000  # ColME holds [agent, agent] tables
AGENTS = 2_000_000
EDGES = 10_000_000
MESSAGE_DEPTH = 8
SAMPLES = 2**28  # of a [time, agent] array
