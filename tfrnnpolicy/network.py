"""The layers of a policy, and its one forward pass over gated tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrnnpolicy import tensors
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.encoders.normalizer import Normalizer
from tfrnnpolicy.heads import ActionHead, ValueHead
from tfrnnpolicy.masking import Gate
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.spaces.spec import describe
from tfrnnpolicy.tensors import Tensor
from tfrnnpolicy.tower import Blueprint, Tower, clone

# Picks actions `[B, 1, ...]` from a distribution of batch shape `[B, 1]`, given the step's inputs.
Choose = Callable[[ActionDistribution, Mapping[str, Any]], Any]


class Unrolled(NamedTuple):
    """What `Policy.unroll` gives."""

    distribution: ActionDistribution  # batch shape [B, T]
    value: Tensor  # [B, T]
    state: Tensor  # after each row's last real step
    mask: Tensor  # [B, T], true on real steps


class Decision(NamedTuple):
    """What `Policy.act` gives."""

    action: Any  # [B, ...], ready for a vector env
    log_prob: Any  # [B]
    value: Any  # [B]
    state: Tensor


def greedy(distribution: ActionDistribution, inputs: Mapping[str, Any]) -> Any:
    return distribution._mode()


def sample(distribution: ActionDistribution, inputs: Mapping[str, Any]) -> Any:
    """Samples with `inputs["noise"]`, uniform numbers `[B, noise_size]`."""
    return distribution._from_noise(tf.expand_dims(tf.maximum(inputs["noise"], 2.0**-25), 1))


class Network(keras.layers.Layer):
    """Gate, normaliser, towers and heads. The state is the towers' states side by side, float32 `[B, S]`."""

    def __init__(
        self, blueprint: Blueprint, gate: Gate, core: Any, encoder: Any, *, shared: bool, normalize: bool
    ):
        super().__init__(name="network")
        interface = blueprint.interface
        self.blueprint, self.gate = blueprint, gate
        self.normalizer = Normalizer(interface, normalize)
        # Kept out of Keras' tracking: the towers own these layers.
        self.templates = lambda: (core, encoder)
        self.critic = None if shared else self.new_tower("critic", points=False)
        self.actor = Tower(blueprint, interface.actor_observation, core, encoder, points=True, name="actor")
        self.action_head = ActionHead(interface, blueprint.style, blueprint.head_units)
        self.value_head = ValueHead(blueprint.style, blueprint.head_units)
        self.towers_size = self.actor.state_size + (0 if self.critic is None else self.critic.state_size)
        # Never zero wide, which export formats cannot hold.
        self.state_size = max(self.towers_size, 1)
        self.built = True

    def new_tower(self, name: str, *, points: bool) -> Tower:
        """A tower like the actor's, with weights of its own, that sees critic-only keys too."""
        core, encoder = map(clone, self.templates())
        return Tower(
            self.blueprint, self.blueprint.interface.observation, core, encoder, points=points, name=name
        )

    def copy(self) -> Network:
        """A built network of the same design, with weights of its own."""
        core, encoder = map(clone, self.templates())
        shared, normalize = self.critic is None, self.normalizer.enabled
        other = Network(self.blueprint, self.gate, core, encoder, shared=shared, normalize=normalize)
        other.step({**trees.stack([self.gate.padding()]), "state": other.initial_state(1)}, greedy)
        return other

    @property
    def value_variables(self) -> list[Any]:
        """The trainable variables on which the value depends and the action does not."""
        return self.value_head.trainable_variables + (self.critic.trainable_variables if self.critic else [])

    def initial_state(self, batch_size: Any) -> Tensor:
        columns = self.actor.initial_state(batch_size)
        columns += [] if self.critic is None else self.critic.initial_state(batch_size)
        return tf.concat(columns, 1) if columns else tf.zeros([batch_size, 1])

    def forward(self, batch: Mapping[str, Any], state: Tensor = None, *, critic: bool = True) -> Unrolled:
        """Runs over a gated batch `[B, T, ...]`. Without `critic`, a separate critic gives no `value`."""
        if state is None:
            state = self.initial_state(tensors.shape(batch["mask"])[0])
        split = self.actor.state_size
        features, columns = self.actor.run(batch, self.normalizer, state[:, :split])
        distribution = self.action_head.distribution(features, batch.get("action_mask"))
        if self.critic is not None and critic:
            features, more = self.critic.run(batch, self.normalizer, state[:, split : self.towers_size])
            columns += more
        elif self.towers_size > split:
            columns.append(
                tensors.where(batch["is_first"][:, 0], tf.zeros_like(state[:, split:]), state[:, split:])
            )
        value = self.value_head.value(features) if critic or self.critic is None else None
        return Unrolled(
            distribution, value, tf.concat(columns, 1) if columns else tf.zeros_like(state), batch["mask"]
        )

    def step(self, inputs: Mapping[str, Any], choose: Choose, *, critic: bool = True) -> Decision:
        """`forward` at T=1, from the gate to the action.

        Args:
            inputs: Dense tensors `[B, ...]`: the interface's inputs, `state`, optionally `mask`, and whatever
                `choose` reads.
            choose: Picks the action.
            critic: Whether critic-only keys are given, and a separate critic runs.
        """
        interface = self.blueprint.interface
        batch = {**interface.select(inputs), "mask": inputs.get("mask", tf.ones_like(inputs["is_first"]))}
        batch = trees.map_tree(lambda tensor: tf.expand_dims(tensor, 1), batch)
        batch = self.gate(batch, None if critic else interface.actor_observation)
        distribution, value, state, _ = self.forward(batch, inputs["state"], critic=critic)
        action = choose(distribution, inputs)
        # Scored as the env will get it, so that training finds exactly the same log-probability.
        results = (action, distribution._score(action), value)
        action, log_prob, value = trees.map_tree(lambda tensor: tf.squeeze(tensor, 1), results)
        return Decision(action, log_prob, value, state)

    def describe(self, title: str) -> str:
        """A table of the inputs, the state and each part's trainable weights."""
        interface = self.blueprint.interface
        extra = [name for name in interface.padding() if name not in ("observations", "is_first")]
        rows = [
            ("observation", describe(interface.observation)),
            ("other inputs", ", ".join(extra) or "none"),
        ]
        rows += [("action", describe(interface.action)), ("state", f"{self.state_size:,} floats a row")]
        parts: dict[str, list[Any]] = {}
        for tower in filter(None, (self.actor, self.critic)):
            parts[f"{tower.name} encoder"] = [tower.encoder, tower.item_encoder, *tower.hidden]
            parts[f"{tower.name} {type(tower.core).__name__ if tower.core else 'memory'}"] = [tower.core]
        parts |= {"action head": [self.action_head], "value head": [self.value_head], "total": [self]}
        for name, layers in parts.items():
            count = sum(int(tf.size(w)) for layer in filter(None, layers) for w in layer.trainable_weights)
            rows.append((name, f"{count:,} weights"))
        width = max(len(name) for name, _ in rows)
        return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in rows)])
