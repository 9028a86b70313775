"""Running a frozen encoder once for each frame, ahead of the passes and critics that need its features."""

from __future__ import annotations

import numpy as np
import psutil

from tfrnnpolicy._internal import devices, lists, shapes, trees
from tfrnnpolicy._internal.compiled import Argument, Compiled, Mode
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Arrays, Steps
from tfrnnpolicy.network.network import Network

# A smaller encoder without convolutions costs less to run again than a call of its own does.
_LEAST_WEIGHTS = 10_000
_FRAMES_AT_ONCE = 64


class FrozenEncoders:
    """Those of a network's encoders that are worth it, as their weights are now.

    Their features travel in the field `encoded`, under each encoder's `fingerprint`. A tower takes them in
    place of calling any copy that has the same fingerprint.
    """

    def __init__(self, net: Network, mode: Mode):
        self._net = net
        self._encoders = [
            encoder
            for encoder in net.actor.step_encoders()
            if not encoder.layer.trainable_weights
            and (
                sum(np.prod(weight.shape) for weight in encoder.layer.weights) >= _LEAST_WEIGHTS
                or any(len(weight.shape) > 3 for weight in encoder.layer.weights)
            )
        ]
        self.fingerprints = [encoder.fingerprint() for encoder in self._encoders]
        self._run = Compiled(self._features, "eager" if mode == "eager" else "graph", devices.of(net))

    def __bool__(self) -> bool:
        return bool(self._encoders)

    def __call__(self, steps: Steps) -> dict[str, np.ndarray]:
        """Features `[N, F]` of the `observations` of `steps`.

        Rows where `mask` is false get the padding's.
        """
        seen: Steps = {name: steps[name] for name in ("observations", "action_mask", "mask") if name in steps}
        return dict(zip(self.fingerprints, (tensor.numpy() for tensor in self._run(seen))))

    def _features(self, steps: Argument) -> Tree:
        batch = trees.map_tree(lambda tensor: tensor[:, None], steps)
        batch = self._net.gate({**batch, "is_first": batch["mask"]})
        return tuple(self._net.actor.features_of(encoder, batch) for encoder in self._encoders)


class FeatureCache:
    """Keeps those features for the frames of a log or a replay, in up to a quarter of the free memory.

    Args:
        encoders: Not empty.
        frames: How many different frames there can be at a time.
    """

    def __init__(self, encoders: FrozenEncoders, frames: int):
        self.encoders = encoders
        self._frames = frames
        self._held = np.zeros(0, np.int64)  # the number of the frame in each slot
        self._features: dict[str, np.ndarray] = {}

    def features(self, windows: Arrays, frames: np.ndarray) -> dict[str, np.ndarray]:
        """`[W, T, F]` for windows whose slots hold the frames numbered `frames`, `[W, T]`."""
        real = windows["mask"]
        numbers, firsts, inverse = np.unique(frames[real], return_index=True, return_inverse=True)
        places = tuple(index[firsts] for index in np.nonzero(real))
        if not len(self._held):
            self._allocate(self._encode(windows, trees.take(places, slice(1))))
        slots = numbers % len(self._held)
        found = trees.take(self._features, slots)
        missing = np.flatnonzero(self._held[slots] != numbers)
        for start in range(0, len(missing), _FRAMES_AT_ONCE):
            rows = missing[start : start + _FRAMES_AT_ONCE]
            for name, values in self._encode(windows, trees.take(places, rows)).items():
                found[name][rows] = self._features[name][slots[rows]] = values
            self._held[slots[rows]] = numbers[rows]
        index = np.zeros(real.shape, np.int64)
        index[real] = inverse
        return trees.take(found, index)

    def _encode(self, windows: Arrays, places: tuple[np.ndarray, ...]) -> dict[str, np.ndarray]:
        count = len(places[0])
        names = [name for name in ("observations", "action_mask", "mask") if name in windows]
        steps = lists.padded(trees.take({name: windows[name] for name in names}, places))
        # To one of a few sizes, since each is traced anew.
        steps = trees.map_tree(lambda x: trees.grow(x, (shapes.bucket(count), *x.shape[1:])), steps)
        return trees.take(self.encoders(steps), slice(count))

    def _allocate(self, example: dict[str, np.ndarray]) -> None:
        frame_bytes = sum(4 * values.shape[1] for values in example.values())
        size = max(min(self._frames, psutil.virtual_memory().available // 4 // frame_bytes), 1)
        self._held = np.full(size, -1)
        self._features = {name: np.zeros((size, x.shape[1]), np.float32) for name, x in example.items()}


def with_features(windows: Arrays, cache: FeatureCache | None) -> Arrays:
    """A store's windows, with `encoded` in place of the numbers of their `frames` if there is a cache."""
    frames = windows.pop("frames", None)
    if cache is not None and windows["mask"].any():
        windows["encoded"] = cache.features(windows, frames)
    return windows


def renewed(cache: FeatureCache | None, net: Network, mode: Mode, frames: int) -> FeatureCache | None:
    """The cache for a network as it is now: the given one, if that is still right."""
    encoders = FrozenEncoders(net, mode)
    if cache is not None and cache.encoders.fingerprints == encoders.fingerprints:
        return cache
    return FeatureCache(encoders, frames) if encoders else None
