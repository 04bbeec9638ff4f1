"""Size limits of mean estimation. Each is checked before anything of that size is allocated."""

DENSE_AGENTS = 5_000  # ColME holds [agent, agent] tables
AGENTS = 2_000_000
EDGES = 10_000_000
MESSAGE_DEPTH = 8
SAMPLES = 2**28  # of a [time, agent] array, or in all the agents' windows
DIMENSION = 32  # of a sample, or of a regression's features
TABLE = 2**28  # numbers in a table by peer and agent
ROWS = 2**27  # of a table for `fit`
COMPARISONS = 10**11  # steps × agents², for ColME in `fit`
