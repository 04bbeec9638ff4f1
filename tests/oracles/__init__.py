"""Plain NumPy and SciPy versions of what the package computes, sharing no code with it."""
