"""The one model that acts, trains and exports."""

from __future__ import annotations

import contextlib
import os
import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import checks, files, inputs, network
from tfrnnpolicy.acting import Acting
from tfrnnpolicy.cluster import Cluster
from tfrnnpolicy.encoders.layers import Style
from tfrnnpolicy.export import export_network
from tfrnnpolicy.masking import Gate
from tfrnnpolicy.network import Decision, Network, Unrolled
from tfrnnpolicy.spaces import dense, trees
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.serialize import sample_to_json, space_from_json, space_to_json
from tfrnnpolicy.spaces.spec import MASK_KEY, holds_mask
from tfrnnpolicy.stepping.backends import EnvLike, open_envs
from tfrnnpolicy.storable import Storable
from tfrnnpolicy.tensors import Tensor
from tfrnnpolicy.tower import Blueprint

# AutoGraph has nothing to convert here, and would spend seconds finding that out in a user's `tf.function`.
_plain: Callable[[Any], Any] = tf.autograph.experimental.do_not_convert


@keras.saving.register_keras_serializable("tfrnnpolicy")
class Policy(Storable):
    """A policy with a memory. It takes raw observations and gives actions ready for an env.

    Args:
        observation_space: The space of one env's observations.
        action_space: The space of one env's actions.
        core: The memory (see `tfrnnpolicy.cores`), or None for none.
        units: The width of encoders and heads.
        encoder: A Keras layer for the whole observation, or a dict of them by key ("a/b" for a nested one).
            It gets raw steps `[N, ...]`, lists as `Padded`, and always `training=False`.
        encoder_units: The widths of the dense layers between the encoder and the core; by default `[units]`.
        head_units: The widths of the hidden layers in each head; by default `[units]`.
        activation: The Keras name of those layers' activation.
        shortcut: Whether the heads also see the present step directly, past the core.
        shared_memory: Whether the value uses the actor's encoder and core, or has its own. By default it
            does, unless there are `critic_keys`.
        set_pooling: How a list is pooled beside its mean: "max" or "attention".
        normalize_observations: Whether the built-in encoders standardise Boxes by running statistics.
        padding_observation: The member of the space that encoders see on padded steps. By default ones
            clipped to the bounds, one-item lists, and every action allowed.
        mask_value: If set, and `unroll` is given no lengths, a step that holds only this value is padding.
        masked_actions: Whether every decision comes with an action mask. By default, whether observations
            hold "action_mask"; `from_env` looks in the other places too.
        pointer: The key of a `Sequence` ("" if that is the whole observation) from which a Discrete action
            picks one item. Items are scored by their content, so the policy carries over to longer lists.
        previous_action: Whether the action before each observation is an input.
        previous_reward: Whether the reward before each observation is an input.
        ignore_keys: Keys of the observation that nothing sees.
        critic_keys: Keys that only critics see, and that serving does not need.
        seed: Seeds the initial weights, except those of layers that were made beforehand. By default, and
            for those, they follow `keras.utils.set_random_seed`.
        name: The model's name.
    """

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        core: keras.layers.Layer | None = None,
        *,
        units: int = 64,
        encoder: keras.layers.Layer | Mapping[str, keras.layers.Layer] | None = None,
        encoder_units: Sequence[int] | None = None,
        head_units: Sequence[int] | None = None,
        activation: str = "relu",
        shortcut: bool = True,
        shared_memory: bool | None = None,
        set_pooling: str = "max",
        normalize_observations: bool = True,
        padding_observation: Any = None,
        mask_value: float | None = None,
        masked_actions: bool | None = None,
        pointer: str | None = None,
        previous_action: bool = False,
        previous_reward: bool = False,
        ignore_keys: Sequence[str] = (),
        critic_keys: Sequence[str] = (),
        seed: int | None = None,
        name: str | None = None,
    ):
        super().__init__(name=name)
        if self.compute_dtype != "float32":
            raise ValueError(
                f"Policies compute in float32, but Keras' global dtype policy is {self.dtype_policy.name!r}. "
                "Set it to 'float32', and pass `dtype=` to the layers of your own `encoder` instead."
            )
        if core is not None and not (isinstance(core, keras.layers.Layer) and hasattr(core, "initial_state")):
            raise TypeError(
                f"`core`: expected a Keras layer with `initial_state(batch_size)` and `call(inputs, state, "
                f"is_first, mask)`, got {core!r}. Subclass `tfrnnpolicy.cores.StepCore`."
            )
        ignore_keys, critic_keys = _keys(ignore_keys), _keys(critic_keys)
        if shared_memory and critic_keys:
            raise ValueError("`critic_keys` need a critic with its own memory. Leave `shared_memory` out.")
        if masked_actions is None:
            masked_actions = holds_mask(observation_space) and MASK_KEY not in ignore_keys
        interface = Interface(
            observation_space,
            action_space,
            masked=bool(masked_actions),
            previous_action=bool(previous_action),
            previous_reward=bool(previous_reward),
            pointer=pointer,
            ignore_keys=ignore_keys,
            critic_keys=critic_keys,
        )
        units = checks.whole("units", units, "features")
        style = Style(units, activation, checks.one_of("set_pooling", set_pooling, ["max", "attention"]))
        widths = _widths("encoder_units", encoder_units, units), _widths("head_units", head_units, units)
        blueprint = Blueprint(interface, style, *widths, bool(shortcut))
        shared = not critic_keys if shared_memory is None else shared_memory
        self._normalizes = bool(normalize_observations)
        self._trained = self.add_weight(shape=(), initializer="zeros", trainable=False)
        with seeded(seed):
            gate = Gate(interface, padding_observation, mask_value)
            self._network = Network(blueprint, gate, core, encoder, shared=shared, normalize=self._normalizes)
            self._network.step(
                {**trees.stack([gate.padding()]), "state": self.initial_state(1)}, network.greedy
            )
        self._acting = Acting(self._network)
        self.built = True

    @classmethod
    def from_env(cls, env: EnvLike, **options: Any) -> Self:
        """A policy for an env's spaces. The env is reset once, to find out whether it gives action masks."""
        with contextlib.closing(open_envs(env, None, 1)) as envs:
            envs.reset(None)
        if envs.mask_source in ("info", "method"):
            options.setdefault("masked_actions", True)
        return cls(envs.observation_space, envs.action_space, **options)

    @classmethod
    def from_episodes(cls, episodes: Any, **options: Any) -> Self:
        """A policy for the spaces of `Episodes`, masked if they hold action masks."""
        options.setdefault("masked_actions", episodes.masked)
        return cls(episodes.observation_space, episodes.action_space, **options)

    @property
    def observation_space(self) -> gym.Space[Any]:
        return self._interface.observation_space

    @property
    def action_space(self) -> gym.Space[Any]:
        return self._interface.action_space

    @property
    def masked_actions(self) -> bool:
        return self._interface.masked

    @property
    def core(self) -> keras.layers.Layer | None:
        """The actor's core."""
        return self._network.actor.core

    @property
    def padding_observation(self) -> Any:
        """What encoders see on padded steps, as a member of the space without its ignored keys."""
        padding = trees.stack([self._network.gate.padding()])
        (observation,) = dense.to_samples(self._interface.observation, padding["observations"])
        if self._interface.mask_in_observation:
            observation[MASK_KEY] = padding["action_mask"][0].astype(np.int8)
        return observation

    @property
    def _interface(self) -> Interface:
        return self._network.blueprint.interface

    def initial_state(self, batch_size: Any) -> Tensor:
        """The memory at the start of an episode. It is opaque, of fixed shape and batch first."""
        if not tf.is_tensor(batch_size):
            batch_size = checks.whole("batch_size", batch_size, "rows")
        return self._network.initial_state(batch_size)

    @_plain
    def unroll(
        self,
        observations: Any,
        seq_lens: Any = None,
        *,
        mask: Any = None,
        state: Tensor = None,
        is_first: Any = None,
        action_mask: Any = None,
        previous_action: Any = None,
        previous_reward: Any = None,
    ) -> Unrolled:
        """Runs over sequences, differentiably. Whatever fills padded steps changes nothing.

        Args:
            observations: `[B, T, ...]` in the space's structure: arrays, tensors (ragged too) or lists.
            seq_lens: `[B]`, the real steps of each row. By default those of a ragged input, or else all.
            mask: `[B, T]`, in place of `seq_lens`. It may have holes, over which the state is kept.
            state: The state before the first step; by default `initial_state`.
            is_first: `[B, T]`, true where an episode starts. The row is reset before that step.
            action_mask: `[B, T, choices]`, if actions are masked and the observations do not hold the mask.
            previous_action: `[B, T, ...]`, what the env executed before each observation, if it is an input.
            previous_reward: `[B, T]`, what the env paid before each observation, if the policy uses it.
        """
        given = {"observations": observations, "is_first": is_first, "action_mask": action_mask}
        given |= {"previous_action": previous_action, "previous_reward": previous_reward}
        batch = inputs.sequences(self._network.gate, given, seq_lens, mask)
        if state is not None:
            state = inputs.checked_state(state, self._network.state_size, batch)
        return self._network.forward(self._network.gate(batch), state)

    call = __call__ = unroll

    @_plain
    def act(
        self,
        observation: Any,
        state: Tensor,
        *,
        mask: Any = None,
        is_first: Any = None,
        action_mask: Any = None,
        previous_action: Any = None,
        previous_reward: Any = None,
        greedy: bool = False,
        seed: Any = None,
    ) -> Decision:
        """Takes one step: `unroll` at T=1, and a choice. Gives NumPy, or tensors inside a `tf.function`.

        Args:
            observation: `[B, ...]`, as a vector env gives it.
            state: From `initial_state(B)`, or from the call before.
            mask: `[B]`. Rows where it is false keep their state, and their results mean nothing.
            is_first: `[B]`, true where an episode starts.
            action_mask: `[B, choices]`, as in `unroll`.
            previous_action: `[B, ...]`, as in `unroll`.
            previous_reward: `[B]`, as in `unroll`.
            greedy: Whether to take the likeliest action instead of sampling.
            seed: An int, or int32 `[B, 2]` with a seed for each row, as an export's `sample` takes it. The
                same seed gives the same draw, so change it every step.
        """
        given = {"observations": observation, "is_first": is_first, "action_mask": action_mask}
        given |= {"previous_action": previous_action, "previous_reward": previous_reward}
        batch = inputs.single_steps(self._network.gate, given, mask)
        batch["state"] = inputs.checked_state(state, self._network.state_size, batch)
        return self._acting.decide(batch, greedy=greedy, seed=seed)

    def export(self, path: files.PathLike, format: str = "tf_saved_model", version: int | None = None) -> str:
        """Writes the policy for serving, checked against this one, and returns the path written.

        Args:
            path: A folder.
            format: "tf_saved_model", "litert" or "onnx".
            version: If given, the export goes to `path/<version>`, which must not exist yet.
        """
        if not Cluster(self.distribute_strategy).is_chief:
            return os.path.join(path, "" if version is None else str(version))
        return export_network(self._network, path, format, version)

    def summary(
        self, line_length: int | None = None, print_fn: Callable[..., Any] | None = None, **_: Any
    ) -> None:
        """Prints what the policy takes and gives, and the weights of its parts."""
        (print_fn or print)(self._network.describe(f"{type(self).__name__} {self.name!r}"))

    def get_config(self) -> dict[str, Any]:
        blueprint, interface = self._network.blueprint, self._interface
        core, encoder = map(keras.saving.serialize_keras_object, self._network.templates())
        gate = self._network.gate
        return {
            **super().get_config(),
            "observation_space": space_to_json(interface.observation_space),
            "action_space": space_to_json(interface.action_space),
            "core": core,
            "encoder": encoder,
            **vars(blueprint.style),
            "encoder_units": blueprint.encoder_units,
            "head_units": blueprint.head_units,
            "shortcut": blueprint.shortcut,
            "shared_memory": self._network.critic is None,
            "normalize_observations": self._normalizes,
            "padding_observation": sample_to_json(self.padding_observation) if gate.given else None,
            "mask_value": None if gate.mask_value is None else repr(float(gate.mask_value)),
            "masked_actions": interface.masked,
            "pointer": interface.pointer,
            "previous_action": interface.previous_action,
            "previous_reward": interface.previous_reward,
            "ignore_keys": list(interface.ignore_keys),
            "critic_keys": list(interface.critic_keys),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = cls._checked_config(config)
        for key in ("observation_space", "action_space"):
            config[key] = space_from_json(config[key])
        for key in {"core", "encoder"} & set(config):
            config[key] = keras.saving.deserialize_keras_object(config[key], custom_objects)
        if config["mask_value"] is not None:
            config["mask_value"] = float(config["mask_value"])
        return cls(**config)

    @property
    def _is_trained(self) -> bool:
        """Whether any learner has updated it."""
        return bool(self._trained.numpy())

    def _fingerprint(self) -> int:
        """A seed that follows from the weights, so that the policy's seed fixes its learner's critics too."""
        return zlib.crc32(self._network.action_head.output_layer.kernel.numpy().tobytes())


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seeds Keras' initialisers, which draw from `random`, and leaves its global stream as it was."""
    if seed is None:
        yield
        return
    outside = random.getstate()
    random.seed(checks.seed(seed))
    try:
        yield
    finally:
        random.setstate(outside)


def _keys(keys: Sequence[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)


def _widths(name: str, widths: Sequence[int] | int | None, units: int) -> list[int]:
    given = [units] if widths is None else [widths] if isinstance(widths, int) else widths
    return [checks.whole(name, width, "the features of each layer") for width in given]
