"""Plays an episode with a Transformer policy that TensorFlow Serving holds, over gRPC.

It needs `tensorflow-serving-api` and Gymnasium, and not tfrnnpolicy:

    python client.py HOST:PORT MODEL_NAME VERSION ENV_ID
"""

import sys

import grpc
import gymnasium as gym
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


def play(channel: grpc.Channel, name: str, version: int, env: gym.Env, seed: int | None = None) -> float:
    """The return of one episode, in an env whose observations are one Box of floats."""
    server = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    request = predict_pb2.PredictRequest()
    request.model_spec.name = name
    request.model_spec.version.value = version  # a state suits only the version that made it
    request.model_spec.signature_name = "compact"
    request.inputs["state_bytes"].CopyFrom(tf.make_tensor_proto([b""]))

    observation, _ = env.reset(seed=seed)
    total, is_first, ended = 0.0, True, False
    while not ended:
        request.inputs["observation"].CopyFrom(tf.make_tensor_proto(np.float32([observation])))
        request.inputs["is_first"].CopyFrom(tf.make_tensor_proto([is_first]))
        outputs = server.Predict(request, timeout=30).outputs
        if not tf.make_ndarray(outputs["valid"])[0]:
            raise ValueError(f"The policy refused the observation {observation}, or its state.")
        request.inputs["state_bytes"].CopyFrom(outputs["next_state_bytes"])
        observation, reward, terminated, truncated, _ = env.step(tf.make_ndarray(outputs["action"])[0])
        total, is_first, ended = total + float(reward), False, terminated or truncated
    return total


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    address, model_name, model_version, env_id = sys.argv[1:]
    with grpc.insecure_channel(address) as opened:
        print("return", play(opened, model_name, int(model_version), gym.make(env_id)))
