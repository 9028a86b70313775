"""Calls to names that TensorFlow, Keras and TensorFlow Probability do not promise to keep.

This is the first place to look when an upgrade breaks the tests. Internal modules are imported where they are
used, so that one that has gone costs its own feature and no other.
"""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor

FlatCall = Callable[[list[Tensor]], Sequence[Tensor]]


def flat_call(
    concrete: tf.types.experimental.ConcreteFunction, name: str, captured: Sequence[Tensor]
) -> FlatCall:
    """Runs a concrete function on a list of arrays of exactly its dtypes, and gives its list of outputs.

    `name` is the runtime's for it, and `captured` are its hidden inputs. Both can differ from its own only if
    `has_direct_calls`.
    """
    if has_direct_calls():
        return _direct_call(concrete, name, list(captured))

    def public_call(arrays: list[Tensor]) -> Sequence[Tensor]:
        return concrete(*map(tf.convert_to_tensor, arrays))

    return public_call


@functools.cache
def has_direct_calls() -> bool:
    """Whether this TensorFlow's runtime can be called directly, which saves two thirds of an acting step."""
    try:
        with tf.init_scope(), tf.device("CPU"):
            double = tf.function(lambda x: [2 * x], autograph=False)
            concrete = double.get_concrete_function(tf.TensorSpec([1]))
            add_function(concrete.function_def)
            call = _direct_call(concrete, concrete.name.decode(), [])
            array, tensor = shared_memory(np.zeros(1, "float32"))
            array[0] = 3
            return [call([value])[0].numpy()[0] for value in (array, tensor)] == [6, 6]
    except Exception:  # internals that have changed can fail in any way
        return False


def add_function(definition: Any) -> None:
    """Gives the runtime a `FunctionDef` for good, unless it has one of that name."""
    from tensorflow.python.eager import context

    if not context.context().has_function(definition.signature.name):
        context.context().add_function_def(definition)


def _direct_call(
    concrete: tf.types.experimental.ConcreteFunction, name: str, captured: list[Tensor]
) -> FlatCall:
    from tensorflow.python.eager import context, execute
    from tensorflow.python.framework.ops import EagerTensor

    runtime = context.context()
    count = len(concrete.outputs)
    # Options configure the graph optimiser, which XLA does not use, and cost a fifth of a small call.
    is_xla = concrete.function_def.attr["_XlaMustCompile"].b
    options = () if is_xla else sum(runtime.function_call_options.as_attrs().items(), ())

    # The default argument keeps the function alive, which is otherwise known to the runtime only by name.
    def call(arrays: list[Tensor], _: object = concrete) -> Sequence[Tensor]:
        inputs = [x if type(x) is EagerTensor else EagerTensor(x, runtime.device_name) for x in arrays]
        return execute.quick_execute(name, count, inputs + captured, options, runtime)

    return call


def has_started() -> bool:
    """Whether TensorFlow has run an op or listed its devices, after which it reads no more flags."""
    from tensorflow.python.eager import context

    runtime = context.context_safe()
    return runtime is not None and (runtime._initialized or runtime._physical_devices is not None)


def forbid_ops(message: str) -> None:
    """Makes every TensorFlow op of this process raise. After a fork, the threads that run them are gone."""

    def refuse(*_: object) -> None:
        raise RuntimeError(message)

    runtime: Any = sys.modules.get("tensorflow.python.pywrap_tfe")
    if runtime is not None:
        runtime.TFE_Py_Execute = runtime.TFE_Py_FastPathExecute = refuse


def dtype_and_shape(tensor: Tensor) -> tuple[Hashable, Hashable]:
    """Both as cheap keys: the public attributes cost a twentieth of an acting step."""
    try:
        return tensor._datatype_enum(), tensor._shape_tuple()
    except AttributeError:
        return tensor.dtype, tuple(tensor.shape)


def shared_memory(like: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """An array and a host tensor over the same memory, aligned as XLA needs it."""
    memory = np.zeros(like.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    array = memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
    return array, tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def frozen(concrete: tf.types.experimental.ConcreteFunction) -> tf.types.experimental.ConcreteFunction:
    """The function with its variables turned into constants."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(concrete, lower_control_flow=False)


def saved_model_message() -> Any:
    """The protocol buffer class of a `saved_model.pb`."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    return SavedModel


def session_call(session: tf.compat.v1.Session, feeds: list[str], fetches: list[str]) -> Callable[..., Any]:
    """`session.make_callable`, without parsing the feeds on every call, which triples the time of a step."""
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    return session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches))


def announce(key: str, text: str) -> None:
    """Leaves a message for the other workers of the cluster, without waiting for them."""
    from tensorflow.python.eager import context

    context.context().set_config_key_value(key, text)


def await_announcement(key: str, seconds: float) -> str:
    """Waits for another worker's `announce`."""
    from tensorflow.python.eager import context

    return context.context().get_config_key_value(key, int(1000 * seconds))


def sublayers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """The layer and all those inside it."""
    return layer._flatten_layers()


def has_own_losses(layer: keras.layers.Layer) -> bool:
    """Whether a layer itself, and not one inside it, added a loss in its last call."""
    return bool(layer._losses)


def keras_allows_xla(layer: keras.layers.Layer) -> bool:
    """False where Keras itself turns XLA off: a layer without `supports_jit`, or deterministic ops."""
    try:
        from keras.src.trainers.trainer import model_supports_jit
    except ImportError:
        return all(part.supports_jit for part in sublayers(layer))
    return model_supports_jit(layer)


def attached_mask(tensor: Tensor) -> Tensor:
    """The mask that a `keras.layers.Masking` left on its output, or None."""
    return getattr(tensor, "_keras_mask", None)


def untracked(module: tf.Module, nest: Any) -> Any:
    """For assigning to an attribute of a TFP distribution, which would otherwise rewrap dicts and tuples."""
    return module._no_dependency(nest)


def strategy_of(owner: keras.Model | keras.optimizers.Optimizer) -> tf.distribute.Strategy | None:
    """The strategy under whose scope a model or an optimiser was made. A model made under none gives None."""
    return getattr(owner, "_distribute_strategy", None) or getattr(owner, "_distribution_strategy", None)


def momentum_of(adam: keras.optimizers.Adam, variable: keras.Variable) -> keras.Variable:
    return adam._momentums[adam._get_variable_index(variable)]


def start_moving_averages(optimizer: keras.optimizers.Optimizer) -> None:
    """Before any update, sets the averages of `use_ema` to the weights. Keras starts them at 0."""
    if optimizer.use_ema and optimizer.built and not optimizer.iterations.numpy():
        for weight, average in zip(optimizer._trainable_variables, optimizer._model_variables_moving_average):
            if average is not None:
                average.assign(weight)


def run_in_turn(callbacks: keras.callbacks.CallbackList) -> None:
    """Keeps batch callbacks on the calling thread: a second one would compete with the envs."""
    callbacks._async_train = callbacks._async_test = False


def forget_other_values(bar: keras.utils.Progbar, names: Collection[str]) -> None:
    """Takes off a progress bar the numbers that it was shown earlier, apart from `names`."""
    bar._values_order = [name for name in bar._values_order if name in names]


def build_metrics(model: keras.Model, y_true: Any, y_pred: Any) -> None:
    """Makes the variables of a model's compiled metrics, if it has any."""
    if model._compile_metrics is not None and not model._compile_metrics.built:
        model._compile_metrics.build(y_true, y_pred)


def take_restored_epoch(model: keras.Model) -> int | None:
    """The epoch that `BackupAndRestore` has asked to go on from, once."""
    epoch = getattr(model, "_initial_epoch", None)
    model._initial_epoch = None
    return epoch


def weights_file(model: keras.Model) -> bytes:
    """The content of a `.weights.h5`. HDF5 crashes the process if a write to a real file fails."""
    from keras.src.saving import saving_lib

    buffer = io.BytesIO()
    store = saving_lib.H5IOStore(buffer, mode="w")
    saving_lib._save_state(model, store, assets_store=None, inner_path="", visited_saveables=set())
    store.close()
    return buffer.getvalue()


def model_file(model: keras.Model) -> bytes:
    """The content of a `.keras` file, made in memory for the same reason."""
    from keras.src.saving import saving_lib

    buffer = io.BytesIO()
    saving_lib.save_model(model, buffer)
    return buffer.getvalue()
