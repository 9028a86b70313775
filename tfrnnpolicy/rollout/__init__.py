"""A policy in its envs: collecting steps, evaluating, and recording episodes."""
