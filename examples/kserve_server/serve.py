"""Serves an ONNX export to many clients over HTTP, on KServe and without TensorFlow.

    python serve.py EXPORT --http_port 8080

Each episode's state travels with its requests, so the server keeps nothing, and any replica can answer.
A request is `{"instances": [{"observation": ..., "state": ...}]}`, with no state on an episode's first step.
"""

import argparse
import base64

import kserve
import numpy as np
from kserve.errors import InvalidInput

import tfrnnpolicy as trp

# The further inputs that some policies take. If one instance of a request holds one, all must.
INPUTS = ("action_mask", "previous_action", "previous_reward")


class Policy(kserve.Model):
    def __init__(self, name: str, export: str):
        super().__init__(name)
        self.actor = trp.Actor(export)
        self.ready = True

    def predict(
        self, payload: dict, headers: dict | None = None, response_headers: dict | None = None
    ) -> dict:
        try:
            instances = payload["instances"]
            states = [self.decode(one.get("state")) for one in instances]
            names = [name for name in INPUTS if any(name in one for one in instances)]
            given = {name: [one[name] for one in instances] for name in names}
            observations = [one["observation"] for one in instances]
            served = self.actor.act(observations, states, strict=False, **given)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise InvalidInput(f"{type(error).__name__}: {error}") from error
        predictions = [
            {
                "action": row_of(served.action, row),
                "state": base64.b64encode(served.state[row].tobytes()).decode(),
                "valid": bool(served.valid[row]),
                "unfamiliar": bool(served.unfamiliar[row]),
            }
            for row in range(len(instances))
        ]
        return {"predictions": predictions, "version": self.actor.version}

    def decode(self, state: str | None) -> np.ndarray:
        return np.frombuffer(base64.b64decode(state), "float32") if state else self.actor.initial_state(1)[0]


def row_of(actions: object, row: int) -> object:
    """One episode's action as JSON."""
    if isinstance(actions, dict):
        return {key: row_of(part, row) for key, part in actions.items()}
    return [row_of(part, row) for part in actions] if isinstance(actions, tuple) else actions[row].tolist()


class Server(kserve.ModelServer):
    """KServe listens on every address, and has no option for that."""

    host = "127.0.0.1"

    async def _serve(self) -> None:
        self._rest_server.config.host = self.host
        await super()._serve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(parents=[kserve.model_server.parser], description=__doc__)
    parser.add_argument("export", help="an ONNX export, or a folder of versions")
    parser.add_argument("--host", default=Server.host, help="0.0.0.0 in a container")
    options = parser.parse_args()
    Server.host = options.host
    Server(options.http_port, enable_grpc=False).start([Policy("policy", options.export)])
