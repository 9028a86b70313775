"""Recurrent Q-functions, for any kind of action."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from tfrnnpolicy._internal import fingerprints, framework, tensors
from tfrnnpolicy._internal.seeds import seeded
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.untracked import Untracked
from tfrnnpolicy.data.batch import Batch
from tfrnnpolicy.distributions import ActionDistribution, Categorical, parts_of
from tfrnnpolicy.heads import Features, HeadSpec, Independent, Pointer
from tfrnnpolicy.heads.base import created
from tfrnnpolicy.heads.value import ValueHead
from tfrnnpolicy.network.added_actions import AddedActions
from tfrnnpolicy.network.tower import Tower
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import Leaf


class QValues(NamedTuple):
    """Q-values of the given actions.

    Attributes:
        q: `[B, T]`.
        by_choice: For each discrete part of the action, in the order of `tf.nest.flatten`: Q with one of its
            entries changed to each choice and all else kept, `[B, T, ..., n]`.
    """

    q: Tensor
    by_choice: list[Tensor]


class Critic(keras.layers.Layer):
    """`Q = base(history, continuous action) + sum of score(history, continuous action)[discrete choice]`.

    A critic has an encoder and a memory of its own, like the policy's, and sees `critic_keys` too. Its memory
    starts afresh with each sequence's burn-in.

    Args:
        policy: Its design and its statistics are used, and its `seed` fixes the critic's first weights.
        number: Critics of different numbers start from different weights.
        sees_actions: Whether its memory is told each previous action, even if the policy's is not. The
            learner must then set `reads_previous_action`.
    """

    _adds_actions = False  # whether the memory is told the previous action through `AddedActions`

    def __init__(self, policy: Policy, number: int = 0, *, sees_actions: bool = False):
        super().__init__()
        net = policy.network
        self._network = Untracked(net)
        spec = self._spec()
        pointer = net.interface.pointer
        if net.interface.mask_by:
            raise ValueError(
                "SAC and IQL cannot train a `Conditional` head: their critic values each discrete part of an "
                "action by itself. Use PPO, BC or MARWIL."
            )
        with seeded(fingerprints.weights_checksum(net.action_head.weights, number)):
            self.tower = net.new_tower("tower", points=True, sees_actions=sees_actions and pointer is None)
            self.base = ValueHead(spec)
            self.scores = None
            if any(leaf.discrete for leaf in self._leaves()):
                self.scores = created(Independent() if pointer is None else Pointer(pointer), spec)
            batch = Batch(net.gate.padding_batch(1, 1))
            batch["previous_action"] = batch["actions"]
            if self._adds_actions and pointer is None:
                self._add_actions(batch)
            self.values(self.features(batch), batch["actions"])
        self.built = True
        original = net.critic or net.actor
        self.tower.start_from(
            original.core, {encoder.key: encoder.layer for encoder in original.user_encoders()}
        )

    def new_value_head(self) -> ValueHead:
        """A layer whose `value(features)`, `[B, T]`, can learn the value of a history from `features`."""
        net = self._network.value
        batch = Batch(net.gate.padding_batch(1, 1))
        with seeded(fingerprints.weights_checksum([self.base.output_layer.kernel])):
            head = ValueHead(self._spec())
            head.value(self.features(Batch(batch, previous_action=batch["actions"])))
        return head

    def features(self, batch: Batch) -> Features:
        """The features of each step's history, `[B * T, F]`, which do not depend on the action."""
        normalizer = self._network.value.normalizer
        columns = self.tower.initial_state(tensors.shape(batch["mask"])[0])
        state = tf.concat(columns, 1) if columns else None
        if "burn_in" in batch and columns:
            state = tf.stop_gradient(tf.concat(self.tower.run(batch["burn_in"], normalizer, state)[1], 1))
        return self.tower.run(batch, normalizer, state)[0]

    def values(self, features: Features, actions: Tree) -> QValues:
        """Q of actions `[B, T, ...]`, differentiable in their continuous parts."""
        parts = list(zip(self._leaves(), tf.nest.flatten(actions)))
        continuous = [
            features.action_scale.features(leaf, tensors.merge_axes(action))
            for leaf, action in parts
            if not leaf.discrete
        ]
        features = dataclasses.replace(features, flat=tf.concat([features.flat, *continuous], -1))
        q = self.base.value(features)
        if self.scores is None:
            return QValues(q, [])
        changes = []
        for (leaf, action), scores in zip(parts, parts_of(self.scores.distribution(features, None))):
            if leaf.discrete:
                chosen = tf.reduce_sum(tf.where(scores.chosen(action), scores.logits, 0.0), -1)
                q += scores.sum_event(chosen)
                changes.append(scores.logits - chosen[..., None])
        return QValues(q, [tensors.expand_like(q, change) + change for change in changes])

    @staticmethod
    def expected_minimum(opinions: Sequence[QValues], distribution: ActionDistribution) -> Tensor:
        """The mean over `distribution` of the lowest Q, `[B, T]`, from several critics' Q of one sample.

        For each discrete entry the sum over its choices is exact, with the rest of the action at the sample.
        So the result is exact for one Discrete action, and has an unbiased value and gradient for any.
        """
        parts = [part for part in parts_of(distribution) if isinstance(part, Categorical)]
        if not parts:
            return tf.reduce_min([opinion.q for opinion in opinions], 0)
        value = through_probs = 0.0
        for index, part in enumerate(parts):
            lowest = tf.reduce_min([opinion.by_choice[index] for opinion in opinions], 0)
            probs = part.probs_parameter()
            fixed = tf.stop_gradient(probs)
            value += part.sum_event(tf.reduce_sum(fixed * lowest, -1))
            through_probs += part.sum_event(tf.reduce_sum((probs - fixed) * tf.stop_gradient(lowest), -1))
        # Each entry gives an estimate of the same value, but only its own share of the gradient.
        return value / sum(part.noise_size() for part in parts) + through_probs

    def _add_actions(self, example: Batch) -> None:
        tower = self.tower
        if tower.hidden and tower.core is not None and not tower.sees_actions:
            features = tower.previous_action_features(example, self._network.value.normalizer).shape[-1]
            tower.added_actions = AddedActions(features, tower.architecture.encoder_units[-1])

    def _spec(self) -> HeadSpec:
        """One layer deeper than the policy's heads."""
        spec = self._network.value.architecture.head_spec()
        return dataclasses.replace(spec, hidden_units=[*spec.hidden_units, spec.style.units])

    def _leaves(self) -> list[Leaf]:
        """The action's arrays, in the order of `tf.nest.flatten`."""
        action = self._network.value.interface.action
        return tf.nest.flatten(dense.map_leaves(lambda leaf, _: leaf, action, dense.default_sample(action)))


def sync_copied_layers(learner: keras.Model) -> None:
    """Freezes critics' copies of users' layers as the originals are. Untrained copies take their values."""
    policy = learner.policy
    net = policy.network
    if net.critic is not None:
        net.critic.follow(net.actor, values=not policy.is_trained)
    for tower in framework.sublayers(learner):
        if isinstance(tower, Tower) and tower is not net.actor and tower is not net.critic:
            tower.follow(net.critic or net.actor, values=not learner.optimizer.iterations.numpy())
