"""Values under the discounted and the episodic objective, from dense arrays."""

import numpy as np


def discounted_gaps(transitions, rewards, discount):
    values = np.zeros(len(rewards))
    for _ in range(int(40 / (1 - discount))):
        q = rewards + discount * transitions @ values
        values = q.max(1)
    return values[:, None] - q


def stage_values(transitions, rewards, length, policy=None):
    """[stage, S, A] action values, of the best policy or of [stage, S, A] probabilities."""
    values, stages = np.zeros(len(rewards)), []
    for stage in reversed(range(length)):
        stages.insert(0, rewards + transitions @ values)
        values = stages[0].max(1) if policy is None else (policy[stage] * stages[0]).sum(1)
    return np.array(stages)
