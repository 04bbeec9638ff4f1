"""Size limits. Each is checked before anything of that size is allocated."""

STATES = 100_000
ENTRIES = 2**24  # states × actions × widest successor list
DENSE_ENTRIES = 2**27  # of an [S, A, S] array given as input
CLUSTERED_PAIRS = 4_096  # ApproxEquivalence holds [pair, pair] tables
DIAMETER_STATES = 4_096  # the diameter takes one planning problem per state
GAP_CLASSES = 4_096  # Theorem 8's sample size compares every two classes
POLICY_STATES = 1_024  # a policy's gain comes from powers of its [S, S] matrix
ARMS = 100_000
CELLS = 100_000  # settings in one study
HORIZON = 2_000_000_000  # counts are int32
CHECKPOINTS = 1_000_000
RUNS = 10_000_000
CSV_BYTES = 2**28
RESULT_BYTES = 4 * 2**30

DENSE_AGENTS = 5_000  # ColME holds [agent, agent] tables
AGENTS = 2_000_000
EDGES = 10_000_000
MESSAGE_DEPTH = 8
SAMPLES = 2**28  # of a [time, agent] array
