"""What an observation or action is, and how values of a Gymnasium space become dense arrays.

Everything here is plain NumPy. The *dense form* of a space mirrors its structure: a dict for `Dict`, a tuple
for `Tuple`, `Padded(values, lengths)` for `Sequence`, and an array with leading batch axes for each leaf.
"""
