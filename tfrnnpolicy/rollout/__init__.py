"""A policy in its envs: choosing actions, and collecting the steps."""
