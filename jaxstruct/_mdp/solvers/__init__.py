"""Planning in a known MDP, or in a set of MDPs."""
