"""The built-in learners, and the parts that they are made of."""
