"""Writing LiteRT (formerly TensorFlow Lite) files, with built-in ops only."""

from __future__ import annotations

import copy
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfrnnpolicy.export import flatbuffer, formats, readers, saved_model
from tfrnnpolicy.export.graph import GraphDef
from tfrnnpolicy.export.signature import Signature

# How weights can be stored. Inputs, outputs and the state stay float32.
QUANTIZATIONS = ("float16", "int8")
_OPS_WITH_WEIGHTS = ("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "GATHER")


def write(graph: GraphDef, signatures: Sequence[Signature], file: Path, quantize: str | None = None) -> None:
    readers.litert_runtime()  # checking the export will need it
    # By way of a SavedModel, the one source whose signature the converter keeps.
    with tempfile.TemporaryDirectory(dir=file.parent) as source:
        saved_model.write(graph, signatures, Path(source, formats.SAVED_MODEL.file))
        converter = tf.lite.TFLiteConverter.from_saved_model(source)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        if quantize == "int8":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]  # without sample data, only the weights
        try:
            model = converter.convert()
        except Exception as error:  # the converter's own error type is private
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
            reason = f"it has no built-in op for {', '.join(ops)}" if ops else f"{error!s:.300}"
            raise ValueError(
                f"The format 'litert' cannot hold this policy: {reason}. Replace the layer that is the "
                "cause, or export as 'tf_saved_model'."
            ) from error
    if quantize == "float16":
        model = _with_float16_weights(model)
    if quantize is not None and not _holds(model, quantize):
        raise ValueError(
            f"`quantize={quantize!r}` would change nothing: LiteRT leaves arrays of under 1,024 weights as "
            "they are, and this policy has no larger one. Leave `quantize` out."
        )
    file.write_bytes(model)


def _with_float16_weights(model: bytes) -> bytes:
    """Stores the matrices and kernels as float16.

    The converter would store every constant so, bounds and statistics too, and float16 ends at 65,504.
    """
    parsed, schema = flatbuffer.parse(model), flatbuffer.schema()
    codes = flatbuffer.op_names(parsed)
    parsed.operatorCodes.append(flatbuffer.op_code("DEQUANTIZE", version=3))  # the first that reads float16
    for graph in parsed.subgraphs:
        read = {
            index
            for op in graph.operators
            if codes[op.opcodeIndex] in _OPS_WITH_WEIGHTS
            for index in op.inputs[:2]
        }
        for index in sorted(read):
            tensor = graph.tensors[index]
            data = parsed.buffers[tensor.buffer].data
            if data is None or tensor.type != schema.TensorType.FLOAT32 or len(tensor.shape) < 2:
                continue
            stored, buffer, widen = copy.copy(tensor), schema.BufferT(), schema.OperatorT()
            buffer.data = np.frombuffer(data, np.float32).astype(np.float16).view(np.uint8)
            stored.type, stored.buffer = schema.TensorType.FLOAT16, len(parsed.buffers)
            stored.name += b"/float16"
            widen.opcodeIndex, widen.inputs, widen.outputs = len(codes), [len(graph.tensors)], [index]
            tensor.buffer = 0  # the empty one: the tensor is now computed
            parsed.buffers.append(buffer)
            graph.tensors.append(stored)
            graph.operators.insert(0, widen)
    return flatbuffer.serialize(parsed)


def _holds(model: bytes, dtype: str) -> bool:
    interpreter = readers.litert_runtime().Interpreter(model_content=model)
    return any(tensor["dtype"] == np.dtype(dtype) for tensor in interpreter.get_tensor_details())
