"""Size limits of MDPs. Each is checked before anything of that size is allocated."""

from jaxstruct._core.checks import InputError, within_limit

STATES = 100_000
ENTRIES = 2**24  # states × actions × widest successor list
DENSE_ENTRIES = 2**27  # of an [S, A, S] array given as input
CLUSTERED_PAIRS = 16_384  # ApproxEquivalence holds a [pair, pair] table of bytes
SOFT_PAIRS = 4_096  # its smooth version holds several of floats
DIAMETER_STATES = 4_096  # the diameter takes one planning problem per state
GAP_CLASSES = 4_096  # Theorem 8's sample size compares every two classes
DIMENSIONS = 32  # of a state's coordinates
POLICY_STATES = 1_024  # a policy's gain comes from powers of its [S, S] matrix


def check_table(states: int, actions: int, width: int) -> None:
    """Refuse an empty or oversized [S, A, W] table."""
    if min(states, actions, width) < 1:
        raise InputError("an MDP needs at least one state, one action and one successor")
    within_limit("the number of states", states, STATES)
    within_limit("states × actions × successors", states * actions * width, ENTRIES)
