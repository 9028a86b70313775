"""A client without tfrnnpolicy. It replays the jobs in a pickle through each runtime's own public API."""

import json
import pickle
import sys
from pathlib import Path

sys.modules["tfrnnpolicy"] = None  # importing it now raises

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
import tensorflow as tf  # noqa: E402
from ai_edge_litert.interpreter import Interpreter  # noqa: E402


def load(folder, format, signature):
    if format == "tf_saved_model":
        function = tf.saved_model.load(folder).signatures[signature]
        return lambda inputs: function(**{name: tf.constant(array) for name, array in inputs.items()})
    if format == "litert":
        runner = Interpreter(f"{folder}/policy.tflite").get_signature_runner(signature)
        return lambda inputs: runner(**inputs)
    session = onnxruntime.InferenceSession(f"{folder}/policy.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))


def replay(folder, signature, steps):
    description = json.loads(Path(folder, "policy.json").read_text())
    step, results = load(folder, description["format"], signature), {}
    for rows in (1, 3):
        state, results[rows] = np.zeros((rows, description["state_size"]), "float32"), []
        for inputs in steps:
            outputs = step({name: array[:rows] for name, array in inputs.items()} | {"state": state})
            results[rows].append({name: np.array(array) for name, array in outputs.items()})
            state = results[rows][-1]["next_state"]
    return results


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(
        pickle.dumps({key: replay(*job) for key, job in pickle.loads(file.read_bytes()).items()})
    )
