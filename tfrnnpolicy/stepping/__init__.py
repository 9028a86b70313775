"""Stepping any kind of Gymnasium env, or several, through one interface that knows nothing of networks."""
