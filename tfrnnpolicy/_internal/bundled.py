"""A small compiled step whose arrays travel together. Each input, output and variable costs 2 to 3 us."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import devices, framework, sharing, tensors, trees
from tfrnnpolicy._internal.compiled import Argument, Compiled, Mode, flatten_with_key
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree

# The weights' values at one moment: a vector of the small ones, and then each large one.
Snapshot = tuple[Tensor, ...]

# Copying a larger array into a vector, and out again, takes longer than passing it by itself.
_MOST_BUNDLED = 4096  # numbers
_BUNDLED_DTYPES = (tf.float32, tf.int32, tf.bool)


class Bundle:
    """The places of a list's small arrays in one int32 vector.

    Args:
        arrays: Arrays or tensors of fixed shapes.
        apart: The numbers of those that stay out of the vector, whatever their size.

    Attributes:
        size: The vector's length.
        loose: The numbers of the arrays that it does not hold.
    """

    def __init__(self, arrays: Sequence[Tensor], apart: Sequence[int] = ()):
        self.size, self.loose, self._count = 0, list[int](), len(arrays)
        self._places: list[tuple[int, slice, tuple[int, ...], tf.DType]] = []
        for number, array in enumerate(arrays):
            dtype, shape = tf.as_dtype(array.dtype), tuple(array.shape)
            if (
                number in apart
                or dtype not in _BUNDLED_DTYPES
                or None in shape
                or math.prod(shape) > _MOST_BUNDLED
            ):
                self.loose.append(number)
                continue
            self._places.append((number, slice(self.size, self.size + math.prod(shape)), shape, dtype))
            self.size += math.prod(shape)

    def views(self, vector: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """The number of each bundled array, and its place in `vector`. Booleans are 0 and 1."""
        floats = vector.view(np.float32)
        return [
            (number, (floats if dtype is tf.float32 else vector)[place].reshape(shape))
            for number, place, shape, dtype in self._places
        ]

    def read(self, vector: np.ndarray, loose: Sequence[Tensor]) -> list[Tensor]:
        """All the arrays, from what `join` gave. The bundled ones share the memory of `vector`."""
        arrays, floats = self._with(loose), vector.view(np.float32)
        for number, place, shape, dtype in self._places:
            part = (
                floats[place]
                if dtype is tf.float32
                else vector[place]
                if dtype is tf.int32
                else vector[place] > 0
            )
            arrays[number] = part if len(shape) == 1 else part.reshape(shape)
        return arrays

    def join(self, arrays: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """In a graph: the vector, and then the loose tensors."""
        parts = [tf.zeros(0, tf.int32)]
        for number, _, _, dtype in self._places:
            flat = tf.reshape(arrays[number], [-1])
            parts.append(tf.bitcast(flat, tf.int32) if dtype is tf.float32 else tf.cast(flat, tf.int32))
        return tf.concat(parts, 0), *(arrays[number] for number in self.loose)

    def split(self, vector: Tensor, *loose: Tensor) -> list[Tensor]:
        """In a graph: the inverse of `join`."""
        arrays = self._with(loose)
        parts = tf.split(vector, [place.stop - place.start for _, place, *_ in self._places] or [0])
        for (number, _, shape, dtype), part in zip(self._places, parts):
            typed = tf.bitcast(part, dtype) if dtype is tf.float32 else tf.cast(part, dtype)
            arrays[number] = tf.reshape(typed, shape)
        return arrays

    def _with(self, loose: Sequence[Tensor]) -> list[Tensor]:
        arrays: list[Tensor] = [None] * self._count
        for number, array in zip(self.loose, loose):
            arrays[number] = array
        return arrays


class BundledStep:
    """A function of one dict of dense values, compiled for each set of shapes. It gives NumPy.

    If the dict's `state` is a tensor, the last array of the result stays a tensor too, for the next call.

    Args:
        function: As in `Compiled`, like `mode`, `device` and `trace_key`.
        weights: Those that the function reads from a `snapshot`, in place of their variables.
    """

    def __init__(
        self,
        function: Callable[[Argument], Tree],
        mode: Mode,
        device: str | None,
        trace_key: Callable[[], sharing.TraceKey | None],
        weights: Sequence[keras.Variable] = (),
    ):
        self.function = function
        self.mode = mode
        self.device = device
        self.trace_key = trace_key
        self.weights = list(weights)
        self.bundled_weights = Bundle(self.weights)
        self._calls: dict[Hashable, _Call] = {}

    def snapshot(self) -> Snapshot:
        """The present values of `weights`. No later update changes them."""
        vector = np.empty(self.bundled_weights.size, np.int32)
        for number, view in self.bundled_weights.views(vector):
            view[...] = tensors.read(self.weights[number])
        loose = [tf.convert_to_tensor(self.weights[number].value) for number in self.bundled_weights.loose]
        with devices.scope(self.device):
            return tf.constant(vector), *(loose if self.device is None else map(tf.identity, loose))

    def __call__(self, inputs: Argument, snapshot: Snapshot = ()) -> Tree:
        arrays, key = flatten_with_key(inputs)
        call = self._calls.get(key)
        if call is None:
            call = self._calls[key] = _Call(self, inputs, key)
        return call(arrays, snapshot)


class _Result:
    """How a step's result was bundled. It travels as a dict's key, which a trace holds as a constant."""

    def __init__(self, result: Tree, *, keeps_state: bool):
        arrays = trees.flatten(result)
        self._like = trees.map_tree(lambda _: 0, result)
        self._is_flat = type(self._like) is tuple and all(part == 0 for part in self._like)
        self._kept = [len(arrays) - 1] if keeps_state else []
        self.bundle = Bundle(arrays, self._kept)

    def read(self, vector: Tensor, *loose: Tensor) -> Tree:
        converted = len(loose) - len(self._kept)
        arrays = self.bundle.read(
            vector.numpy(), [*(x.numpy() for x in loose[:converted]), *loose[converted:]]
        )
        return tuple(arrays) if self._is_flat else trees.unflatten(self._like, arrays)


class _Call:
    """A step for one set of shapes."""

    _result: _Result

    def __init__(self, step: BundledStep, inputs: Argument, key: Hashable):
        self._step = step
        self._like = trees.map_tree(lambda _: 0, inputs)
        self._keeps_state = tf.is_tensor(inputs.get("state"))
        arrays = trees.flatten(inputs)
        # In a user's code, an input may decide a shape or an index. XLA builds such an input into the step,
        # and would do so with the whole vector, which the next call overwrites.
        has_user_code = step.trace_key() is None
        apart = [number for number, x in enumerate(arrays) if has_user_code or tf.is_tensor(x)]
        self._bundle = Bundle(arrays, apart)
        self._staged = _StagedVector(self._bundle)

        def trace_key() -> sharing.TraceKey | None:
            found = step.trace_key()
            return found and sharing.TraceKey((found.key, key), found.variables)

        self._compiled = Compiled(self._on_bundled, step.mode, step.device, trace_key=trace_key)
        self._direct: Callable[[list[Tensor]], Sequence[Tensor]] | None = None

    def __call__(self, arrays: list[Tensor], snapshot: Snapshot) -> Tree:
        staged = self._staged
        for number, view in staged.views:
            view[...] = arrays[number]
        loose = [arrays[number] for number in self._bundle.loose]
        if self._direct is not None and not tf.config.functions_run_eagerly():
            return self._result.read(*self._direct([staged.tensor, *loose, *snapshot]))
        found = self._compiled({"inputs": (staged.array.copy(), *loose), "weights": snapshot})
        ((self._result, bundled),) = found.items()
        self._step.mode = self._compiled.mode
        # Only XLA is sure never to return one of its inputs, which the next call would overwrite. Another
        # device keeps the copy that it first made of a tensor, and would never see the next call's inputs.
        if (
            self._compiled.mode in ("auto", "xla")
            and self._step.device is None
            and framework.has_direct_calls()
        ):
            self._direct = next((trace.call for trace in self._compiled.traces.values()), None)
        return self._result.read(*bundled)

    def _on_bundled(self, argument: Argument) -> Tree:
        step = self._step
        inputs = trees.unflatten(self._like, self._bundle.split(*argument["inputs"]))
        if step.weights:
            with keras.StatelessScope(
                list(zip(step.weights, step.bundled_weights.split(*argument["weights"])))
            ):
                result = step.function(inputs)
        else:
            result = step.function(inputs)
        layout = _Result(result, keeps_state=self._keeps_state)
        return {layout: layout.bundle.join(trees.flatten(result))}


class _StagedVector(threading.local):
    """A vector of inputs, and a tensor over the same memory, for each thread. Making a tensor is slow."""

    def __init__(self, bundle: Bundle):
        self.array = np.zeros(bundle.size, np.int32)
        if framework.has_direct_calls():
            self.array, self.tensor = framework.shared_memory(self.array)
        self.views = bundle.views(self.array)
