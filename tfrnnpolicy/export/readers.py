"""Opening a model file in its runtime. Each imports that runtime alone, and only when it is called.

A step is too small to share out, so it runs on one thread. With `default_threads`, the runtime chooses.
"""

from __future__ import annotations

import importlib
import threading
from types import ModuleType

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy.export.signature import Call, Signature


def read_saved_model(model: bytes, signature: Signature, default_threads: bool) -> Call:
    checks.require_full_install("An export in the format 'tf_saved_model'")
    from tfrnnpolicy.export import saved_model

    return saved_model.read(model, signature, default_threads)


def read_onnx(model: bytes, signature: Signature, default_threads: bool) -> Call:
    runtime = _runtime("onnxruntime", "onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 0 if default_threads else 1
    options.log_severity_level = 3
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs, outputs = ([port.name for port in side.ports] for side in (signature.inputs, signature.outputs))
    return lambda arrays: session.run(outputs, dict(zip(inputs, arrays)))


def read_litert(model: bytes, signature: Signature, default_threads: bool) -> Call:
    interpreter = litert_runtime().Interpreter(
        model_content=model, num_threads=None if default_threads else 1
    )
    # The signature's own runner resizes and reallocates on every call, which costs more than a step.
    runner = interpreter.get_signature_runner(signature.name)
    inputs = [runner.get_input_details()[port.name]["index"] for port in signature.inputs.ports]
    outputs = [runner.get_output_details()[port.name]["index"] for port in signature.outputs.ports]
    del runner
    allocated: list[tuple[int, ...]] = []
    lock = threading.Lock()  # the interpreter has one set of buffers

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        shapes = [array.shape for array in arrays]
        with lock:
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


def litert_runtime() -> ModuleType:
    return _runtime("ai_edge_litert.interpreter", "ai-edge-litert", "litert")


def _runtime(module: str, package: str, format: str) -> ModuleType:
    # The format's extra would bring TensorFlow along, which a server may not want.
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"The format {format!r} needs `{package}`: run `pip install {package}`.") from error
