"""Trains the three ready models, exports them here, and writes their measured returns to returns.json."""

import json
from pathlib import Path

import tfrnnpolicy as trp
from tfrnnpolicy.presets import Preset

HERE = Path(__file__).resolve().parent
MODELS = {
    "cartpole_lstm": Preset("tfrnnpolicy/CartPoleNoVelocity-v0", fit_options={"env_steps": 200_000}),
    "recall_transformer": Preset(
        "tfrnnpolicy/RecallCue-v0",
        "transformer",
        policy_options={"units": 32, "memory": 16},
        fit_options={"env_steps": 20_000},
    ),
    "dispatch_pointer": Preset(
        "tfrnnpolicy/Dispatch-v0", policy_options={"pointer": "jobs"}, fit_options={"env_steps": 60_000}
    ),
}

if __name__ == "__main__":
    returns = {}
    for name, preset in MODELS.items():
        policy, _ = preset.train(seed=0, verbose=0)
        result = trp.evaluate(policy.export(HERE / name), preset.env, episodes=100, seed=10_000)
        returns[name] = {"env": preset.env, "mean_return": result.mean_return}
        print(f"{name}: {result}")
        if name == "cartpole_lstm":
            policy.export(HERE / "cartpole_onnx", "onnx", batch_size=1)
    (HERE / "returns.json").write_text(json.dumps(returns, indent=2) + "\n")
