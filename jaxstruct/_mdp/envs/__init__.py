"""The built-in environments, and Gymnasium's."""
