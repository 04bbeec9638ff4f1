"""Size limits of every family. Each is checked before anything of that size is allocated."""

HORIZON = 2_000_000_000  # counts are int32
CHECKPOINTS = 1_000_000
RUNS = 10_000_000
SEED = 2**32 - 1
RESULT_BYTES = 4 * 2**30
