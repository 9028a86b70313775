"""From a network's step to files that serve it, and back to something that runs.

`runtime` and what it imports work without TensorFlow, so this file imports nothing.
"""
