"""Judging a policy from logs alone, in an env that is learned from them."""
