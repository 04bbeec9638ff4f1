"""Expected results of the real algorithms, their derivatives, and tuning."""
