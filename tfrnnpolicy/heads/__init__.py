"""Heads, which turn a policy's features into a distribution over actions."""

from tfrnnpolicy.heads.base import Features, Head, HeadSpec
from tfrnnpolicy.heads.conditional import Conditional
from tfrnnpolicy.heads.independent import Independent
from tfrnnpolicy.heads.mixture import Mixture
from tfrnnpolicy.heads.pointer import Pointer

__all__ = ["Conditional", "Features", "Head", "HeadSpec", "Independent", "Mixture", "Pointer"]
