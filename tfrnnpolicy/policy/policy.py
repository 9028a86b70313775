"""The one model that acts, trains and exports."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks, files, trees
from tfrnnpolicy._internal.cluster import Cluster
from tfrnnpolicy._internal.seeds import seeded
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.cores.cell import as_core
from tfrnnpolicy.encoders.action_scale import ActionRange, checked_ranges
from tfrnnpolicy.encoders.base import MESSAGE_ROUNDS, Style
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.export.exporter import ExportOptions, export_network
from tfrnnpolicy.heads import Head
from tfrnnpolicy.logs.episodes import Episodes, store_of
from tfrnnpolicy.network import inputs
from tfrnnpolicy.network.acting import Acting
from tfrnnpolicy.network.action_limits import ActionChange, checked_limits
from tfrnnpolicy.network.gate import Gate
from tfrnnpolicy.network.network import Decision, GivenLayers, Network, Unrolled
from tfrnnpolicy.network.summary import summarize
from tfrnnpolicy.network.tower import Architecture, Encoders
from tfrnnpolicy.policy import adapting
from tfrnnpolicy.policy import options as policy_options
from tfrnnpolicy.policy.supervised import Supervised, plain
from tfrnnpolicy.policy.symbolic import PolicyLayer, SymbolicOutputs
from tfrnnpolicy.spaces import dense, mask_tables
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.names import Names, PartNames
from tfrnnpolicy.spaces.spec import MASK_KEY, MaskShapes, action_spec, holds_mask


@keras.saving.register_keras_serializable("tfrnnpolicy")
class Policy(Supervised):
    """A policy with a memory. It takes raw observations and gives actions ready for an env.

    Args:
        observation_space: The space of one env's observations.
        action_space: The space of one env's actions.
        core: The memory: one of `tfrnnpolicy.cores`, a Keras RNN cell, or None for none.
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
        item_attention: Layers in which a list's items attend to each other, before they are pooled or pointed
            at.
        message_rounds: How many edges away a graph's nodes hear from.
        convolve_frames: Whether Boxes of rank 2 and 4 are pictures too, as those of rank 3 are. By default
            they are flattened, with a warning if they look like frames.
        normalize_observations: Whether the built-in encoders standardise Boxes by running statistics.
        padding_observation: The member of the space that encoders see on padded steps. By default ones
            clipped to the bounds, one-item lists, and every action allowed.
        mask_value: If set, and `unroll` is given no lengths, a step that holds only this value is padding.
        masked_actions: Whether every decision comes with an action mask. By default, whether observations
            hold "action_mask"; `from_env` looks in the other places too.
        mask_key: The key of the observation that holds the action mask, if it is not "action_mask".
        mask_shapes: For `heads.Conditional`, the masks that are tables, as in `{"target": [U, T]}`. They are
            found in the observation's space, and by `from_env` and `from_episodes`.
        action_head: One of `tfrnnpolicy.heads`, or your own; by default `Independent()`.
        action_range: `(low, high)` in the action's units: where useful continuous actions lie, if the bounds
            are far wider or absent. Exploration starts there, and can still reach the bounds. Each end is a
            number or an array. For an action of several Boxes, it may be a dict of such pairs by key.
        max_action_change: The most by which a continuous action may differ from the one before it in its
            episode, in the action's units: a number, one for each entry, or a dict of those by key. The
            policy then takes `previous_action`, even if its network is not to see that.
        pointer: Short for `action_head=Pointer(pointer)`: the action picks an item of the list under this
            key.
        previous_action: Whether the action before each observation is an input. By default only under a
            `max_action_change`, where it says which actions are in reach, and not in `from_episodes`.
        previous_reward: Whether the reward before each observation is an input.
        ignore_keys: Keys of the observation that nothing sees.
        critic_keys: Keys that only critics see, and that serving does not need.
        names: What the entries and the choices of the spaces are called, as in `Episodes.names`. Logs are
            then matched by name, and exports list the names.
        seed: Seeds the initial weights, except those of layers that were made beforehand. By default, and
            for those, they follow `keras.utils.set_random_seed`.
        name: The model's name.

    Attributes:
        network: The layers. Algorithms use its `unroll`, `copy`, `actor_variables` and `value_variables`.
    """

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        core: keras.layers.Layer | None = None,
        *,
        units: int = 64,
        encoder: Encoders = None,
        encoder_units: Sequence[int] | None = None,
        head_units: Sequence[int] | None = None,
        activation: str = "relu",
        shortcut: bool = True,
        shared_memory: bool | None = None,
        set_pooling: str = "max",
        item_attention: int = 0,
        message_rounds: int = MESSAGE_ROUNDS,
        convolve_frames: bool | None = None,
        normalize_observations: bool = True,
        padding_observation: Any = None,
        mask_value: float | None = None,
        masked_actions: bool | None = None,
        mask_key: str = MASK_KEY,
        mask_shapes: MaskShapes | None = None,
        action_head: Head | None = None,
        action_range: ActionRange | None = None,
        max_action_change: ActionChange | None = None,
        pointer: str | None = None,
        previous_action: bool | None = None,
        previous_reward: bool = False,
        ignore_keys: Sequence[str] = (),
        critic_keys: Sequence[str] = (),
        names: Mapping[str, PartNames] | None = None,
        seed: int | None = None,
        name: str | None = None,
    ):
        super().__init__(name)
        if self.compute_dtype != "float32":
            raise ValueError(
                f"Policies compute in float32, but Keras' global dtype policy is {self.dtype_policy.name!r}. "
                "Set it to 'float32', and pass `dtype=` to the layers of your own `encoder` instead."
            )
        ignore_keys = policy_options.keys(ignore_keys)
        critic_keys = policy_options.keys(critic_keys)
        if shared_memory and critic_keys:
            raise ValueError("`critic_keys` need a critic with its own memory. Leave `shared_memory` out.")
        masks_were_stated = masked_actions is not None
        if masked_actions is None:
            masked_actions = holds_mask(observation_space, mask_key) and mask_key not in ignore_keys
        given = GivenLayers(as_core(core), encoder, policy_options.head(action_head, pointer))
        if masked_actions and holds_mask(observation_space, mask_key) and mask_shapes is None:
            mask_shapes = mask_tables.shapes_in(action_spec(action_space), observation_space[mask_key])  # type: ignore[index]
        interface = Interface(
            observation_space,
            action_space,
            masked=bool(masked_actions),
            previous_action=max_action_change is not None
            if previous_action is None
            else bool(previous_action),
            previous_reward=bool(previous_reward),
            pointer=given.action_head.pointer,
            ignore_keys=ignore_keys,
            critic_keys=critic_keys,
            mask_key=mask_key,
            names=dict(names or {}),
            max_action_change=checked_limits(action_spec(action_space), max_action_change),
            **policy_options.conditions(given.action_head, action_space, mask_shapes, masked=masked_actions),
        )
        units = checks.whole("units", units, "features")
        checks.one_of("set_pooling", set_pooling, ["max", "attention"])
        architecture = Architecture(
            interface,
            Style(
                units,
                activation,
                set_pooling,
                bool(convolve_frames),
                checks.whole("item_attention", item_attention, "layers", 0),
                checks.whole("message_rounds", message_rounds, "rounds", 0),
            ),
            encoder_units=policy_options.widths("encoder_units", encoder_units, units),
            head_units=policy_options.widths("head_units", head_units, units),
            shortcut=bool(shortcut),
            shared_memory=not critic_keys if shared_memory is None else bool(shared_memory),
            normalize_observations=bool(normalize_observations),
            action_ranges=checked_ranges(interface.action, action_range),
        )
        with seeded(seed):
            self.network = Network(architecture, Gate(interface, padding_observation, mask_value), given)
        self._weight_seed = None if seed is None else checks.seed(seed)
        self._acting = Acting(self.network)
        self.built = True
        for message in policy_options.option_warnings(
            self.network, convolve_frames, masks_were_stated=masks_were_stated
        ):
            warn(message)

    @classmethod
    def from_env(cls, env: EnvLike, **options: Any) -> Self:
        """A policy for an env's spaces. The env is reset once, to find out whether it gives action masks."""
        with opened(env) as envs:
            gives_masks = envs.gives_masks() and not holds_mask(envs.observation_space)
            if gives_masks and options.setdefault("masked_actions", True):
                options.setdefault("mask_shapes", envs.mask_shapes)
        if envs.critic_keys:
            options.setdefault("critic_keys", envs.critic_keys)
        return cls(envs.observation_space, envs.action_space, **options)

    @classmethod
    def from_episodes(cls, episodes: Episodes, **options: Any) -> Self:
        """A policy for the spaces and names of `Episodes`, masked if they hold action masks."""
        options.setdefault("names", episodes.names)
        options.setdefault("previous_action", False)  # From a log, a policy may learn only to repeat it.
        if episodes.masked and options.setdefault("masked_actions", True):
            options.setdefault("mask_shapes", store_of(episodes).mask_shapes)
        return cls(episodes.observation_space, episodes.action_space, **options)

    @property
    def observation_space(self) -> gym.Space[Any]:
        return self.network.interface.observation_space

    @property
    def action_space(self) -> gym.Space[Any]:
        return self.network.interface.action_space

    @property
    def names(self) -> Names:
        return copy.deepcopy(self.network.interface.names)

    @property
    def masked_actions(self) -> bool:
        return self.network.interface.masked

    @property
    def core(self) -> keras.layers.Layer | None:
        """The actor's core."""
        return self.network.actor.core

    @property
    def padding_observation(self) -> Any:
        """What encoders see on padded steps, as a member of the space without its ignored keys."""
        interface, padding = self.network.interface, trees.stack([self.network.gate.padding()])
        (observation,) = dense.to_samples(interface.observation, padding["observations"])
        if interface.mask_in_observation:
            allowed = padding["action_mask"][0].astype(np.int8)
            observation[interface.mask_key] = interface.mask_as_observed(allowed)
        return observation

    def initial_state(self, batch_size: Any) -> Tensor:
        """The memory at the start of an episode. It is opaque, of fixed shape and batch first."""
        if not tf.is_tensor(batch_size):
            batch_size = checks.whole("batch_size", batch_size, "rows")
        return self.network.initial_state(batch_size)

    @plain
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
        batch = inputs.sequences(self.network.gate, given, seq_lens, mask)
        if state is not None:
            state = inputs.checked_state(state, self.network.state_size, batch)
        return self.network.forward(self.network.gate(batch), state)

    call = unroll

    @plain
    def __call__(
        self, observations: Any, seq_lens: Any = None, *, training: Any = None, **others: Any
    ) -> Any:
        """`unroll`. Given Keras' symbolic tensors, it adds the policy to a functional model instead."""
        if not any(isinstance(part, keras.KerasTensor) for part in keras.tree.flatten(observations)):
            return self.unroll(observations, seq_lens, **others)
        given = {"observations": observations, "seq_lens": seq_lens, **others}
        outputs = PolicyLayer(self)({name: value for name, value in given.items() if value is not None})
        return SymbolicOutputs(**outputs)

    def adapt(self, data: Episodes | tf.data.Dataset | Any) -> None:
        """Sets the statistics that standardise observations, as `keras.layers.Normalization.adapt` does.

        Learners do this themselves; a training loop of your own should. If the data hold actions and the
        policy is untrained, the units of continuous actions are set too.

        Args:
            data: `Episodes`; observations `[N, ...]` or `[N, T, ...]`; a dict of `observations` with
                `seq_lens` or `mask`, and perhaps `actions`; or a finite dataset of any of the last three.
        """
        batches = adapting.real_steps(self.network, data)
        self.network.normalizer.adapt(batches, observations=True, actions=not self.is_trained)

    @plain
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
        batch = inputs.single_steps(self.network.gate, given, mask)
        batch["state"] = inputs.checked_state(state, self.network.state_size, batch)
        return self._acting.decide(batch, greedy=greedy, seed=seed)

    def export(
        self,
        path: files.PathLike,
        format: str = "tf_saved_model",
        version: int | None = None,
        *,
        quantize: str | None = None,
        episodes: Episodes | None = None,
        batch_size: int | None = None,
        probabilities: bool = False,
    ) -> str:
        """Writes the policy for serving, checked against this one, and returns the path written.

        Args:
            path: A folder.
            format: "tf_saved_model", "litert" or "onnx".
            version: If given, the export goes to `path/<version>`, which must not exist yet.
            quantize: "float16" or "int8", to store the weights of a LiteRT export in fewer bits.
            episodes: Real episodes, which `quantize` needs. If the export decides otherwise than this policy
                on them, it is refused with a `ValueError`.
            batch_size: 1 for constant shapes, as microcontrollers and generated C need them. Such an export
                has no `log_prob` and no `value`.
            probabilities: Whether to add an output of that name, with each discrete choice's probability.
        """
        interface = self.network.interface.without_critic()
        store = None if episodes is None else adapting.checked_store(interface, episodes, "`episodes`")
        options = ExportOptions(format, version, quantize, store, batch_size, bool(probabilities))
        export = functools.partial(export_network, self.network, files.local_path(path), options)
        return Cluster(self.distribute_strategy).done_by_chief(export)

    def summary(
        self, line_length: int | None = None, print_fn: Callable[..., Any] | None = None, **layout: Any
    ) -> None:
        """Prints what the policy takes and gives, and the weights of its parts.

        Args:
            line_length: The most characters in a line, beyond which a row wraps.
            print_fn: Called with the text, in place of `print`.
            **layout: Keras's options for its table of layers. They do not apply, and give a warning.
        """
        if asked := [f"`{name}`" for name, value in layout.items() if value]:
            warn(f"A policy's summary is not a table of layers. Leave out {', '.join(asked)}.")
        (print_fn or print)(summarize(self.network, f"{type(self).__name__} {self.name!r}", line_length))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **policy_options.config_of(self.network, self.padding_observation)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**policy_options.from_config(cls._checked_config(config), custom_objects))

    def _key_order(self) -> list[str]:
        return self.network.interface.key_order


def acting_of(policy: Policy) -> Acting:
    """A policy's compiled steps, which are no promise to users."""
    return policy._acting  # noqa: SLF001


def weight_seed_of(policy: Policy) -> int | None:
    """The `seed` that the constructor was given."""
    return policy._weight_seed  # noqa: SLF001
