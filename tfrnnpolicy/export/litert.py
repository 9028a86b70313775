"""Writing LiteRT (formerly TensorFlow Lite) files, with built-in ops only."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfrnnpolicy.export import formats, readers, saved_model
from tfrnnpolicy.export.graph import GraphDef
from tfrnnpolicy.export.signature import Signature

# How weights can be stored. Inputs, outputs and the state stay float32.
QUANTIZATIONS = ("float16", "int8")


def write(graph: GraphDef, signatures: Sequence[Signature], file: Path, quantize: str | None = None) -> None:
    readers.litert_runtime()  # checking the export will need it
    # By way of a SavedModel, the one source whose signature the converter keeps.
    with tempfile.TemporaryDirectory(dir=file.parent) as source:
        saved_model.write(graph, signatures, Path(source, formats.SAVED_MODEL.file))
        converter = tf.lite.TFLiteConverter.from_saved_model(source)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        if quantize is not None:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]  # without sample data, int8 weights
            converter.target_spec.supported_types = [tf.float16] if quantize == "float16" else []
        try:
            model = converter.convert()
        except Exception as error:  # the converter's own error type is private
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
            reason = f"it has no built-in op for {', '.join(ops)}" if ops else f"{error!s:.300}"
            raise ValueError(
                f"The format 'litert' cannot hold this policy: {reason}. Replace the layer that is the "
                "cause, or export as 'tf_saved_model'."
            ) from error
    if quantize is not None and not _holds(model, quantize):
        raise ValueError(
            f"`quantize={quantize!r}` would change nothing: LiteRT leaves arrays of under 1,024 weights as "
            "they are, and this policy has no larger one. Leave `quantize` out."
        )
    file.write_bytes(model)


def _holds(model: bytes, dtype: str) -> bool:
    interpreter = readers.litert_runtime().Interpreter(model_content=model)
    return any(tensor["dtype"] == np.dtype(dtype) for tensor in interpreter.get_tensor_details())
