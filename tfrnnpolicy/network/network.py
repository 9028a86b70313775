"""The layers of a policy, and its one forward pass over gated tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import fingerprints, framework, tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.untracked import Untracked
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.encoders.normalizer import Normalizer
from tfrnnpolicy.heads import Conditional, Head, Independent, Pointer
from tfrnnpolicy.heads.base import created
from tfrnnpolicy.heads.contract import check_distribution
from tfrnnpolicy.heads.value import ValueHead
from tfrnnpolicy.network import action_limits, copies
from tfrnnpolicy.network.gate import Gate
from tfrnnpolicy.network.tower import Architecture, Encoders, Tower
from tfrnnpolicy.spaces import masks
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Leaf

# Picks actions `[B, 1, ...]` from a distribution of batch shape `[B, 1]`, given the step's inputs.
Choose = Callable[[ActionDistribution, Mapping[str, Tensor]], Tree]


class _UnrolledParts(NamedTuple):
    distribution: ActionDistribution
    value: Tensor
    state: Tensor
    mask: Tensor


class Unrolled(_UnrolledParts):
    """A policy's outputs on sequences. It unpacks into the first four.

    Attributes:
        distribution: Over actions, with batch shape `[B, T]`.
        value: `[B, T]`.
        state: `[B, S]`, after each row's last real step.
        mask: `[B, T]`, true on real steps.
        features: `[B, T, F]`, what the action head sees. A `tf.function` returns only the other four.
    """

    features: Tensor = None

    def with_features(self, features: Tensor) -> Self:
        self.features = features
        return self


class Decision(NamedTuple):
    """What `Policy.act` gives."""

    action: Any  # [B, ...], ready for a vector env
    log_prob: Any  # [B]
    value: Any  # [B]
    state: Tensor


class GivenLayers(NamedTuple):
    """The layers that a user gave to a policy."""

    core: keras.layers.Layer | None
    encoder: Encoders
    action_head: Head


def greedy(distribution: ActionDistribution, inputs: Mapping[str, Tensor]) -> Tree:
    return distribution.mode()


def sample(distribution: ActionDistribution, inputs: Mapping[str, Tensor]) -> Tree:
    """Samples with `inputs["noise"]`, uniform numbers `[B, noise_size]`."""
    return distribution.from_noise(tf.expand_dims(tf.maximum(inputs["noise"], 2.0**-25), 1))


class Network(keras.layers.Layer):
    """Gate, normaliser, towers and heads. The state is the towers' states side by side, float32 `[B, S]`.

    Attributes:
        state_size: `S`.
        noise_size: How many uniform numbers one action is sampled from.
    """

    def __init__(self, architecture: Architecture, gate: Gate, given: GivenLayers):
        super().__init__(name="network")
        interface = architecture.interface
        self.architecture = architecture
        self.gate = gate
        self.normalizer = Normalizer(
            interface, architecture.style, architecture.normalize_observations, architecture.action_ranges
        )
        # The towers own these layers.
        self._given = Untracked(given)
        self.critic = None if architecture.shared_memory else self.new_tower("critic", points=False)
        seen = interface.actor_observation
        self.actor = Tower(architecture, seen, given.core, given.encoder, points=True, name="actor")
        self.action_head = created(given.action_head, architecture.head_spec())
        self.value_head = ValueHead(architecture.head_spec())
        self.towers_size = self.actor.state_size + (0 if self.critic is None else self.critic.state_size)
        # Never zero wide, which export formats cannot hold.
        self.state_size = max(self.towers_size, 1)
        self.built = True
        self.noise_size = self._run_once().noise_size()
        if self.critic is not None:
            self.critic.start_from(given.core, self.actor.named_encoders(given.encoder))

    @property
    def interface(self) -> Interface:
        return self.architecture.interface

    @property
    def actor_variables(self) -> list[keras.Variable]:
        """The trainable variables on which the action depends."""
        return self.actor.trainable_variables + self.action_head.trainable_variables

    @property
    def value_variables(self) -> list[keras.Variable]:
        """The trainable variables on which the value depends and the action does not."""
        return self.value_head.trainable_variables + (self.critic.trainable_variables if self.critic else [])

    def copy(self) -> Network:
        """A network of the same design and the same outputs, with weights of its own."""
        clones: list[Any] = [copies.clone(layers) for layers in self.given()]
        other = Network(self.architecture, self.gate, GivenLayers(*clones))
        copies.copy_state(self, other, trained_too=True)
        return other

    def new_tower(self, name: str, *, points: bool, sees_actions: bool = False) -> Tower:
        """An unbuilt tower like the actor's, with weights of its own, that sees critic-only keys too."""
        core, encoder = copies.clone(self.given().core), copies.clone(self.given().encoder)
        tower = Tower(self.architecture, self.interface.observation, core, encoder, points=points, name=name)
        tower.sees_actions |= sees_actions
        return tower

    def user_layers(self) -> list[keras.layers.Layer]:
        """Every layer that this package did not write, or that was put inside one such."""
        core, encoder, head = self.given()
        roots = [*self.actor.named_encoders(encoder).values()]
        roots += [layer for layer in (getattr(core, "cell", core), head) if _is_users(layer)]
        return [layer for root in roots for layer in framework.sublayers(root) if layer.built]

    @property
    def is_built_in(self) -> bool:
        """Whether it has only this package's layers, and no picture larger than a small grid."""
        return not self.user_layers() and all(len(w.shape) < 4 or w.shape[0] <= 2 for w in self.weights)

    def given(self) -> GivenLayers:
        """The layers that the user passed to the policy."""
        return self._given.value

    def fingerprint(self) -> Hashable | None:
        """All that the outputs depend on, apart from the weights; None if users' layers make that unknown."""
        layers = None if self.user_layers() else fingerprints.stock_layers(self)
        if layers is None:
            return None
        options = {**vars(self.architecture), "interface": self.interface.to_json()}
        return layers, repr(options), *(array.tobytes() for array in trees.flatten(self.gate.padding()))

    def has_own_encoder(self, leaf: Leaf) -> bool:
        """Whether a user's layer encodes this part of the observation."""
        names = self.actor.named_encoders(self.given().encoder)
        return any(f"{leaf.name}/".startswith(f"{name}/") for name in names)

    def example_distribution(self) -> ActionDistribution:
        """What the head gives for one step of padding, to see what kind of distribution that is."""
        return self.forward(self.gate.padding_batch(1, 1), acting=True).distribution

    def log_action_size(self) -> Tensor:
        """The sum of the logarithms of all continuous entries' units: what their units add to an entropy."""
        scale = self.normalizer.action_scale
        return sum((tf.reduce_sum(tf.math.log(scale.units(leaf).size)) for leaf in scale.boxes), 0.0)

    def initial_state(self, batch_size: Any) -> Tensor:
        columns = self.actor.initial_state(batch_size)
        if self.critic is not None:
            columns += self.critic.initial_state(batch_size)
        return tf.concat(columns, 1) if columns else tf.zeros([batch_size, 1])

    def unroll(self, batch: Mapping[str, Tree]) -> Unrolled:
        """The outputs on a learner's `Batch`: from its `state` if it has one, and after its burn-in."""
        state = batch.get("state")
        if "burn_in" in batch:
            state = tf.stop_gradient(self.forward(batch["burn_in"], state).state)
        return self.forward(batch, state)

    def forward(
        self, batch: Mapping[str, Tree], state: Tensor = None, *, critic: bool = True, acting: bool = False
    ) -> Unrolled:
        """Runs over a gated batch `[B, T, ...]`.

        Args:
            batch: The policy's inputs, and `mask`.
            state: The state before it; by default the initial one.
            critic: Whether a separate critic runs. Without it there is no `value`.
            acting: Whether the losses that users' layers add are of no interest.
        """
        if state is None:
            state = self.initial_state(tensors.shape(batch["mask"])[0])
        split = self.actor.state_size
        features, columns = self.actor.run(batch, self.normalizer, state[:, :split], acting=acting)
        distribution = self.action_head.distribution(features, batch.get("action_mask"))
        if self.interface.max_action_change:
            distribution = action_limits.limited(distribution, self.interface, batch)
        critic_state = state[:, split : self.towers_size]
        value = None
        if self.critic is None:
            value = self.value_head.value(features)
        elif critic:
            seen, critic_columns = self.critic.run(batch, self.normalizer, critic_state, acting=acting)
            value = self.value_head.value(seen)
            columns += critic_columns
        elif self.critic.state_size:
            columns.append(tensors.where(batch["is_first"][:, 0], tf.zeros_like(critic_state), critic_state))
        following = tf.concat(columns, 1) if columns else tf.zeros_like(state)
        return Unrolled(distribution, value, following, batch["mask"]).with_features(features.values)

    def step(self, inputs: Mapping[str, Tree], choose: Choose, *, critic: bool = True) -> Decision:
        """`forward` at T=1, from the gate to the action.

        Args:
            inputs: Dense tensors `[B, ...]`: the interface's inputs, `state`, optionally `mask`, and whatever
                `choose` reads.
            choose: Picks the action.
            critic: Whether critic-only keys are given, and a separate critic runs.
        """
        batch = self.interface.select(inputs)
        if "encoded" in inputs:
            batch["encoded"] = inputs["encoded"]
        batch["mask"] = inputs["mask"] if "mask" in inputs else tf.ones_like(inputs["is_first"])
        batch = trees.map_tree(lambda tensor: tf.expand_dims(tensor, 1), batch)
        batch = self.gate(batch, None if critic else self.interface.actor_observation)
        distribution, value, state, _ = self.forward(batch, inputs["state"], critic=critic, acting=True)
        action = choose(distribution, inputs)
        # Scored as the env will get it, so that training finds exactly the same log-probability.
        results = (action, distribution.score(action), value)
        action, log_prob, value = trees.map_tree(lambda tensor: tf.squeeze(tensor, 1), results)
        return Decision(action, log_prob, value, state)

    def _run_once(self) -> ActionDistribution:
        """Builds every layer, and tries out a user's head."""
        if type(self.action_head) in (Conditional, Independent, Pointer):
            return self.example_distribution()
        batch = self.gate.padding_batch(2, 3)
        if self.interface.masked and not self.interface.lists_pointed_at:
            # Only the last choice of each part is allowed, which a head that ignores masks will not find.
            last_choices = np.cumsum(masks.choices(self.interface.action)) - 1
            batch["action_mask"] &= np.isin(np.arange(self.interface.mask_size), last_choices)
        distribution = self.forward(batch, acting=True).distribution
        check_distribution(self.action_head, distribution, self.interface, batch)
        return distribution


def _is_users(layer: keras.layers.Layer | None) -> bool:
    return layer is not None and not type(layer).__module__.startswith("tfrnnpolicy.")
