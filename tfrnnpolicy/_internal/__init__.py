"""Plumbing that knows nothing of reinforcement learning. None of it is public."""
