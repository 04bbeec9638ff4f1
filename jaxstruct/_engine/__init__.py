"""The loops that run a learner in an MDP."""
