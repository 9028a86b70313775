"""`Policy` with each of the built-in cores."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import keras

from tfrnnpolicy import cores
from tfrnnpolicy.policy.policy import Policy


class _WithBuiltInCore(Policy):
    _core_options: tuple[str, ...] = ("num_layers",)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["core"]
        return config | {name: getattr(self.core, name) for name in self._core_options}


@keras.saving.register_keras_serializable("tfrnnpolicy")
class LSTMPolicy(_WithBuiltInCore):
    """A `Policy` whose memory is `num_layers` LSTM layers of `units`. `options` are those of `Policy`."""

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        *,
        units: int = 64,
        num_layers: int = 1,
        **options: Any,
    ):
        super().__init__(
            observation_space, action_space, cores.LSTM(units, num_layers), units=units, **options
        )


@keras.saving.register_keras_serializable("tfrnnpolicy")
class GRUPolicy(_WithBuiltInCore):
    """A `Policy` whose memory is a `cores.GRU`, which at first reaches back `horizon` steps."""

    _core_options = ("num_layers", "horizon")

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        *,
        units: int = 64,
        num_layers: int = 1,
        horizon: int = 2,
        **options: Any,
    ):
        core = cores.GRU(units, num_layers, horizon)
        super().__init__(observation_space, action_space, core, units=units, **options)


@keras.saving.register_keras_serializable("tfrnnpolicy")
class TransformerPolicy(_WithBuiltInCore):
    """A `Policy` whose memory is a `cores.Transformer`, whose blocks attend to the last `memory` steps."""

    _core_options = ("num_layers", "num_heads", "memory")

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        *,
        units: int = 64,
        num_layers: int = 2,
        num_heads: int = 4,
        memory: int = 32,
        **options: Any,
    ):
        core = cores.Transformer(units, num_layers, num_heads, memory)
        super().__init__(observation_space, action_space, core, units=units, **options)


@keras.saving.register_keras_serializable("tfrnnpolicy")
class LinearRecurrentPolicy(_WithBuiltInCore):
    """A `Policy` whose memory is a `cores.LinearRecurrent`, which at first reaches back `horizon` steps."""

    _core_options = ("num_layers", "horizon")

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        *,
        units: int = 64,
        num_layers: int = 1,
        horizon: int = 256,
        **options: Any,
    ):
        core = cores.LinearRecurrent(units, num_layers, horizon)
        super().__init__(observation_space, action_space, core, units=units, **options)
