"""The loops that run any learner in an MDP."""
