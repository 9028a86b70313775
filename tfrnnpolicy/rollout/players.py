"""A live policy and an export, behind one way of asking for a batch of actions."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import shapes
from tfrnnpolicy._internal.compiled import Mode
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.export import runtime
from tfrnnpolicy.network.acting import Acting
from tfrnnpolicy.network.frozen import FrozenEncoders
from tfrnnpolicy.network.network import Choose
from tfrnnpolicy.rollout.noise import ActionNoise
from tfrnnpolicy.spaces.spec import has_lists

# The actions, their log-probabilities and the values, all NumPy `[N, ...]`, and the next state.
Decided = tuple[Tree, np.ndarray, np.ndarray, Tensor]


class LivePlayer:
    as_state = staticmethod(tf.convert_to_tensor)

    def __init__(self, acting: Acting, choose: Choose, mode: Mode):
        self.interface = acting.net.interface
        self.initial_state = acting.net.initial_state
        self.acting = acting
        self.choose = choose
        self.mode = mode
        self.has_lists = has_lists(self.interface.observation)

    def refresh(self, rows: int) -> None:
        """Takes a snapshot of the weights, to act with until the next call."""
        self.step = self.acting.for_rollouts(self.choose, self.mode, rows)
        self.frozen: FrozenEncoders = self.acting.frozen_encoders(self.mode)
        self.no_noise = np.full((rows, self.acting.net.noise_size), 0.5, np.float32)

    def encode(self, inputs: Steps) -> None:
        """Adds the features of any frozen encoders, which then travel with the step."""
        if not self.frozen:
            inputs.pop("encoded", None)
        elif list(inputs.get("encoded", ())) != self.frozen.fingerprints:
            inputs["encoded"] = self.frozen(inputs)

    def decide(self, inputs: Steps, noise: ActionNoise | None) -> Decided:
        inputs["noise"] = self.no_noise if noise is None else noise.draw(self.no_noise.shape)
        if self.has_lists:
            inputs["observations"] = shapes.even_widths(inputs["observations"], 1)
        return self.step(inputs)


class ExportPlayer:
    as_state = staticmethod(np.asarray)

    def __init__(self, runner: runtime.Runner, greedy: bool):
        self.interface = runner.interface
        self.runner = runner
        self.greedy = greedy

    def initial_state(self, rows: int) -> np.ndarray:
        return np.zeros((rows, self.runner.state_size), np.float32)

    def refresh(self, rows: int) -> None:
        """An export never changes."""

    def encode(self, inputs: Steps) -> None:
        """Its encoders are built in."""

    def decide(self, inputs: Steps, noise: ActionNoise | None) -> Decided:
        rows = len(inputs["state"])
        if noise is not None and not self.greedy:
            inputs["seed"] = noise.rng.integers(2**31, size=(rows, 2), dtype=np.int32)
        outputs = self.runner.run(inputs)
        failed = ~outputs["valid"] & inputs.get("mask", True)
        if noise is not None and failed.any():
            raise ValueError(
                f"The export gives NaN or infinity in env {failed.argmax()}, for an observation that is "
                "itself finite. Look for huge values in it."
            )
        unknown = np.full(rows, np.nan, np.float32)
        log_prob, value = outputs.get("log_prob", unknown), outputs.get("value", unknown)
        state = outputs["next_state"]
        if "mask" in inputs:  # an export has no such input, and moves every row's memory
            state = np.where(inputs["mask"][:, None], state, inputs["state"])
        return outputs["action"], log_prob, value, state


Player = LivePlayer | ExportPlayer
