"""Learning in Markov decision processes."""
