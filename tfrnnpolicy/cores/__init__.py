"""Memories. A core has two methods: `initial_state(batch_size)` and `call(inputs, state, is_first, mask)`."""

from tfrnnpolicy.cores.base import Core, StepCore
from tfrnnpolicy.cores.gated import GRU, LSTM
from tfrnnpolicy.cores.linear import LinearRecurrent
from tfrnnpolicy.cores.transformer import Transformer

__all__ = ["GRU", "LSTM", "Core", "LinearRecurrent", "StepCore", "Transformer"]
