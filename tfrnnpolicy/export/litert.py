"""LiteRT (formerly TensorFlow Lite) files, with built-in ops only."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks
from tfrnnpolicy.export import saved_model
from tfrnnpolicy.export.graph import GraphDef
from tfrnnpolicy.export.signature import GREEDY, Call, Signature

FILE = "policy.tflite"
SIGNATURES = (GREEDY,)


def write(graph: GraphDef, signatures: Sequence[Signature], folder: Path) -> None:
    _runtime()
    # By way of a SavedModel, the one source whose signature the converter keeps.
    with tempfile.TemporaryDirectory(dir=folder) as source:
        saved_model.write(graph, signatures, Path(source))
        converter = tf.lite.TFLiteConverter.from_saved_model(source)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            model = converter.convert()
        except Exception as error:  # the converter's own error type is private
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
            reason = f"it has no built-in op for {', '.join(ops)}" if ops else f"{error!s:.300}"
            raise ValueError(
                f"The format 'litert' cannot hold this policy: {reason}. Replace the layer that is the "
                "cause, or export as 'tf_saved_model'."
            ) from error
    (folder / FILE).write_bytes(model)


def read(model: bytes, signature: Signature) -> Call:
    litert = _runtime()
    interpreter = litert.Interpreter(
        model_content=model,
        num_threads=1,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    # The signature's own runner resizes and reallocates on every call, which costs more than a step.
    runner = interpreter.get_signature_runner(signature.name)
    inputs = [runner.get_input_details()[port.name]["index"] for port in signature.inputs.ports]
    outputs = [runner.get_output_details()[port.name]["index"] for port in signature.outputs.ports]
    del runner
    allocated: list[tuple[int, ...]] = []

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        shapes = [array.shape for array in arrays]
        if shapes != allocated:
            allocated.clear()
            for index, shape in zip(inputs, shapes):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            allocated.extend(shapes)
        for index, array in zip(inputs, arrays):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def _runtime() -> ModuleType:
    return checks.require("ai_edge_litert.interpreter", "litert", "The format 'litert'")
