"""The compiled forms of a network's single step, through which everything acts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import (
    checks,
    devices,
    fingerprints,
    framework,
    shapes,
    sharing,
    tensors,
    trees,
)
from tfrnnpolicy._internal.bundled import BundledStep
from tfrnnpolicy._internal.compiled import Argument, Compiled, Mode
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.distributions.noise import row_noise
from tfrnnpolicy.network import network
from tfrnnpolicy.network.frozen import FrozenEncoders
from tfrnnpolicy.network.network import Choose, Decision, Network
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import has_lists

# A step of more multiplications than this takes a CPU longer than the trip to an accelerator does.
_MOST_WORK_ON_HOST = 20_000_000
_Kept = TypeVar("_Kept")


def sample_by_seed(distribution: ActionDistribution, inputs: Mapping[str, Tensor]) -> Tree:
    """Samples with `inputs["seed"]`, int32 `[B, 2]`."""
    return network.sample(distribution, {"noise": row_noise(inputs["seed"], distribution.noise_size())})


class Acting:
    """Keeps a network's traced steps, so that no caller pays for tracing twice."""

    def __init__(self, net: Network):
        self.net = net
        self.device = devices.of(net)
        self.steps: dict[Hashable, Any] = {}
        self._derives_constants = [layer for layer in net.user_layers() if hasattr(layer, "finalize_state")]
        self._constants = self.constants()
        self._bundles_single_rows = self.device is None and not (
            has_lists(net.interface.observation) or net.user_layers()
        )

    def for_rollouts(self, choose: Choose, mode: Mode, rows: int) -> Callable[[Argument], Tree]:
        """`Network.step` for `rows` envs, on a snapshot of the present weights. Ask again after an update.

        It gives NumPy and a tensor for the state, in a tuple like `Decision`. Updates can go on beside it. A
        small step runs on the host, wherever the weights are.
        """
        if mode == "auto" and not framework.keras_allows_xla(self.net):
            mode = "graph"
        is_small = not devices.is_host(self.device) and self._work(rows) <= _MOST_WORK_ON_HOST
        device = devices.HOST if is_small else self.device

        def make() -> BundledStep:
            is_ours = getattr(choose, "__module__", "").startswith("tfrnnpolicy.")
            weights = [weight for weight in self.net.weights if weight.trainable or weight.dtype == "float32"]
            function = functools.partial(self.net.step, choose=choose)
            return BundledStep(function, mode, device, self._trace_key(choose if is_ours else None), weights)

        step = self._kept((choose, mode, device), make)
        return functools.partial(step, snapshot=step.snapshot())

    def run(self, name: Hashable, function: Callable[[Argument], Tree], inputs: Argument) -> Tree:
        """A step on the present weights, as `BundledStep` gives it. `name` stands for `function`.

        A single row, as in a control loop, is compiled. One graph serves all other batch sizes and list
        widths, since XLA would compile for each.
        """
        rows = len(inputs["is_first"])
        if rows == 1 and self._bundles_single_rows:
            if (name, rows) not in self.steps:
                mode: Mode = "auto" if framework.keras_allows_xla(self.net) else "graph"
                self.steps[name, rows] = BundledStep(function, mode, None, self._trace_key((name, rows)))
            return self.steps[name, rows](inputs)
        step = self._kept(name, lambda: Compiled(function, "graph", self.device, self._free_shapes))
        result = shapes.run_rounded(step, inputs, rows)
        *arrays, last = trees.flatten(result)
        last = last if tf.is_tensor(inputs["state"]) else last.numpy()
        return trees.unflatten(result, [*(array.numpy() for array in arrays), last])

    def frozen_encoders(self, mode: Mode) -> FrozenEncoders:
        """Those of the network as it is now."""
        found = FrozenEncoders(self.net, mode)
        return self._kept(("frozen", mode, *found.fingerprints), lambda: found)

    def decide(self, inputs: dict[str, Tree], *, greedy: bool, seed: Any) -> Decision:
        """One step on checked inputs. Eagerly it gives NumPy, with the action in the space's own dtypes."""
        choose = network.greedy if greedy else sample_by_seed
        if not greedy:
            inputs["seed"] = _row_seeds(seed, inputs["is_first"])
        if not tf.executing_eagerly():
            return self.net.step(inputs, choose)
        action, log_prob, value, state = self.run(
            choose, functools.partial(self.net.step, choose=choose), inputs
        )
        return Decision(dense.to_space_dtypes(self.net.interface.action, action), log_prob, value, state)

    def constants(self) -> tuple[bytes, ...]:
        """The constants that users' layers derive from their weights. A trace is stale once these change."""
        return fingerprints.derived_constants(self._derives_constants)

    def _kept(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        if self._derives_constants and (constants := self.constants()) != self._constants:
            self._constants = constants
            self.steps.clear()
        if key not in self.steps:
            self.steps[key] = make()
        return self.steps[key]

    def _work(self, rows: int) -> float:
        """About how many multiplications a step takes. A convolution uses each weight many times."""
        if any(len(weight.shape) > 3 for weight in self.net.weights):
            return np.inf
        return rows * self.net.count_params()

    def _trace_key(self, name: Hashable | None) -> Callable[[], sharing.TraceKey | None]:
        """For a step that `name` and the network's design say all about; None if they do not."""
        weights = self.net.weights

        def trace_key() -> sharing.TraceKey | None:
            design = None if name is None else self.net.fingerprint()
            return None if design is None else sharing.TraceKey((design, name), weights)

        return trace_key

    def _free_shapes(self, inputs: Argument) -> Tree:
        specs = {name: _free(value, 1) for name, value in inputs.items()}
        if self.net.interface.mask_width is None and "action_mask" in specs:
            specs["action_mask"] = tf.TensorSpec([None, None], tf.bool)
        return specs


def _free(tree: Tree, rank: int) -> Tree:
    """Specs in which the `rank` leading axes and the width of every list are free."""

    def free(part: Tree) -> Tree:
        if isinstance(part, Padded):
            return Padded(_free(part.values, rank + 1), free(part.lengths))
        return tf.TensorSpec([None] * rank + list(part.shape[rank:]), part.dtype)

    return trees.map_tree(free, tree, is_leaf=trees.is_list)


def _row_seeds(seed: Any, like: Tensor) -> Tensor:
    """Int32 `[B, 2]`, from one seed, from a seed for each row, or at random."""
    eager = tf.executing_eagerly()
    if seed is None and not eager:
        return tf.random.uniform([tensors.shape(like)[0], 2], 0, 2**31 - 1, tf.int32)
    if not tf.is_tensor(seed):
        seed = np.asarray(checks.seed(seed) % (2**31 - 1) if np.ndim(seed) == 0 else seed)
    shape = tf.TensorShape(seed.shape)
    per_row = bool(shape.rank)
    if not tf.as_dtype(seed.dtype).is_integer or (
        per_row and not shape.is_compatible_with([like.shape[0], 2])
    ):
        raise ValueError(
            f"`seed`: expected an int or integers of shape [{like.shape[0]}, 2], got {seed!r:.80}."
        )
    if eager:
        rows = np.arange(len(like))
        seeds = np.asarray(seed) if per_row else np.stack([np.full_like(rows, seed), rows], 1)
        return seeds.astype(np.int32)
    seed = tf.cast(seed, tf.int32)
    rows = tf.range(tensors.shape(like)[0])
    return seed if per_row else tf.stack([tf.zeros_like(rows) + seed, rows], 1)
