"""Soft actor-critic (Haarnoja et al. 2018) with recurrent critics, for any kind of action."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import checks, tensors
from tfrnnpolicy.data.steps import Batch
from tfrnnpolicy.distributions.joint import parts_of
from tfrnnpolicy.encoders.layers import action_features
from tfrnnpolicy.heads import ActionHead, Features, ValueHead
from tfrnnpolicy.learners import losses
from tfrnnpolicy.learners.losses import Losses
from tfrnnpolicy.learners.off_policy import OffPolicy
from tfrnnpolicy.learners.returns import has_target, n_step_returns
from tfrnnpolicy.masking import masked_mean
from tfrnnpolicy.network import Network
from tfrnnpolicy.policy import Policy, seeded
from tfrnnpolicy.spaces import dense, trees
from tfrnnpolicy.spaces.spec import Leaf, Spec
from tfrnnpolicy.tensors import Tensor

# The default target for a discrete part, as a share of the entropy of choosing evenly among legal actions.
_DISCRETE_ENTROPY_SHARE = 0.3


@keras.saving.register_keras_serializable("tfrnnpolicy")
class SAC(OffPolicy):
    """Off-policy learning of a stochastic policy, from envs, logs or both.

    Each of the two critics has an encoder and a memory of its own, like the policy's. Sequences start from a
    fresh state. On an env, `fit` defaults to 8 envs and 32 sequences of 32 steps, with 8 steps of burn-in.

    Args:
        policy: The policy to train. Its value learns the soft value.
        updates_per_step: Updates for each env step.
        replay_capacity: In env steps.
        warmup_steps: Env steps that the replay must have taken in, `prefill` included, before updates begin.
        discount: The discount per step.
        target_rate: The share of the way that target networks move in each update.
        temperature: The weight of the entropy; where it starts, if it is tuned.
        tune_temperature: Whether to tune it towards `target_entropy`, where `behavior_weight` is 0.
        target_entropy: In nats per step. By default -1 for each continuous entry (on a range of 2), and 30%
            of the maximum for each discrete one.
        behavior_weight: The weight of cloning the data's actions, against Q scaled to a mean size of 1. By
            default 1 on logs, where plain SAC diverges, and 0 on an env.
        priority_exponent: 0 samples evenly; 1 in proportion to each sequence's error.
        importance_exponent: How fully importance weights make up for that.
        checkpoint_replay: Whether checkpoints hold the replay. Without it, a resumed run warms up again.
        learning_rate: Of the default optimiser.
        learning_rate_schedule: "linear", "cosine" or "constant", over each call to `fit`.
        max_gradient_norm: The gradient of each loss is clipped to this global norm. None does not clip.
        name: The model's name.
    """

    _logged = ("loss", "actor_loss", "critic_loss", "entropy", "temperature")
    _lookahead = 1

    def __init__(
        self,
        policy: Policy,
        *,
        updates_per_step: float = 0.125,
        replay_capacity: int = 200_000,
        warmup_steps: int = 1000,
        discount: float = 0.97,
        target_rate: float = 0.02,
        temperature: float = 0.1,
        tune_temperature: bool = True,
        target_entropy: float | None = None,
        behavior_weight: float | None = None,
        priority_exponent: float = 0.0,
        importance_exponent: float = 0.6,
        checkpoint_replay: bool = False,
        learning_rate: float = 2e-3,
        learning_rate_schedule: str = "constant",
        max_gradient_norm: float | None = 10.0,
        name: str | None = None,
    ):
        settings = {key: value for key, value in locals().items() if key not in ("self", "__class__")}
        start = keras.initializers.Constant(np.log(checks.within("temperature", temperature, 1e-12)))
        if target_entropy is not None:
            checks.within("target_entropy", target_entropy, -np.inf)
        super().__init__(**settings)
        self._log_temperature = self.add_weight(shape=(), initializer=start)
        with seeded(policy._fingerprint()):
            self._critics = [_Critic(policy._network) for _ in range(2)]
            self._targets = [_Critic(policy._network) for _ in range(2)]
        for target in self._targets:
            target.trainable = False
        self._start_targets()
        self.compile()

    def _target_pairs(self) -> list[tuple[Any, Any]]:
        return [pair for t, c in zip(self._targets, self._critics) for pair in zip(t.weights, c.weights)]

    def _objectives(self) -> dict[str, list[Any]]:
        net = self.policy._network
        return {
            "actor_loss": [*net.actor.trainable_variables, *net.action_head.trainable_variables],
            "critic_loss": [variable for critic in self._critics for variable in critic.trainable_variables],
            "temperature_loss": [self._log_temperature],
            "value_loss": net.value_variables,
        }

    def _prepare(self, windows: Batch, rng: np.random.Generator) -> Batch:
        # Drawn for real steps alone, so that the amount of padding does not change it.
        noise = np.full((*windows["mask"].shape, self.policy._interface.noise_size), 0.5, np.float32)
        noise[windows["mask"]] = rng.random((windows["mask"].sum(), noise.shape[-1]), np.float32)
        return {**windows, "noise": noise}

    def _loss_terms(self, batch: Batch, controls: Mapping[str, Tensor]) -> Losses:
        settings, net, mask = self._settings, self.policy._network, has_target(batch)
        out, leaves = self._unroll(net, batch), _flat_leaves(net.blueprint.interface.action)
        temperature = tf.stop_gradient(tf.exp(self._log_temperature))

        # Each part of an action is a value if continuous, and weights over its choices if discrete: one-hot
        # for what was done, probabilities for what the policy would do, whose expectation is then exact.
        taken, proposed, entropy, wanted = [], [], 0.0, 0.0
        noises = tf.split(tf.maximum(batch["noise"], 2.0**-25), [leaf.size for leaf in leaves], -1)
        for leaf, part, action, noise in zip(
            leaves, parts_of(out.distribution), tf.nest.flatten(batch["actions"]), noises
        ):
            if leaf.discrete:
                taken.append(part._chosen(action))
                proposed.append(part.probs_parameter())
                entropy += part._entropy()
                choices = tf.reduce_sum(tf.cast(part._allowed(), tf.float32), -1)
                wanted += _DISCRETE_ENTROPY_SHARE * part._sum_event(tf.math.log(choices))
            else:
                sample, log_density = part._smooth_sample(noise)
                taken.append(action)
                proposed.append(sample)
                entropy -= log_density
                wanted += _continuous_target(leaf)
        wanted = wanted if settings["target_entropy"] is None else settings["target_entropy"]

        def lower_q(critics: Any, features: list[Features]) -> Tensor:
            return tf.minimum(*(critic.q(found, proposed) for critic, found in zip(critics, features)))

        features, lagging = (
            [c.features(net, batch) for c in group] for group in (self._critics, self._targets)
        )
        soft_value = tf.stop_gradient(lower_q(self._targets, lagging) + temperature * entropy)
        targets = n_step_returns(batch, soft_value, settings["discount"], 1)
        estimates = [critic.q(found, taken) for critic, found in zip(self._critics, features)]
        critic_loss = batch.get("weights", 1.0) * sum(losses.squared_error(q, targets) for q in estimates)

        q, cloning = lower_q(self._critics, features), controls["behavior_weight"]
        size = tf.where(cloning > 0, tf.stop_gradient(masked_mean(tf.abs(q), mask)) + temperature, 1.0)
        actor_loss = -(q + temperature * entropy) / size
        actor_loss += cloning * losses.cloning(out.distribution, batch["actions"], mask & (cloning > 0))

        tunes = tf.cast(tf.equal(cloning, 0), tf.float32) * float(settings["tune_temperature"])
        temperature_loss = tunes * self._log_temperature * tf.stop_gradient(entropy - wanted)
        terms = {"loss": actor_loss + critic_loss, "actor_loss": actor_loss, "critic_loss": critic_loss}
        terms |= {"entropy": entropy, "temperature": temperature + tf.zeros_like(entropy)}
        terms |= {
            "temperature_loss": temperature_loss,
            "value_loss": losses.squared_error(out.value, soft_value),
        }
        return Losses(terms, mask, losses.sequence_priorities(estimates[0] - targets, mask, 0.9))


class _Critic(keras.layers.Layer):
    """`Q = base(history, continuous action) + sum of score(history, continuous action)[discrete choice]`."""

    def __init__(self, net: Network):
        super().__init__()
        blueprint, interface = net.blueprint, net.blueprint.interface
        self.action = interface.action
        leaves, hidden = _flat_leaves(self.action), [*blueprint.head_units, blueprint.style.units]
        self.tower = net.new_tower("tower", points=True)
        self.base = ValueHead(blueprint.style, hidden)
        self.scores = (
            ActionHead(interface, blueprint.style, hidden) if any(leaf.discrete for leaf in leaves) else None
        )
        batch = net.gate(
            trees.map_tree(
                lambda x: tf.constant(x[None, None]), {**net.gate.padding(), "mask": np.array(True)}
            )
        )
        action = [tf.zeros([1, 1, *leaf.shape, *[1] * leaf.discrete]) for leaf in leaves]
        self.q(self.features(net, batch), action)
        self.built = True

    def features(self, net: Network, batch: Batch) -> Features:
        def joined(columns: list[Tensor]) -> Tensor:
            return tf.concat(columns, 1) if columns else None

        state = joined(self.tower.initial_state(tensors.shape(batch["mask"])[0]))
        if "burn_in" in batch and state is not None:
            state = tf.stop_gradient(joined(self.tower.run(batch["burn_in"], net.normalizer, state)[1]))
        return self.tower.run(batch, net.normalizer, state)[0]

    def q(self, features: Features, action: list[Tensor]) -> Tensor:
        """`[B, T]`, for an action's parts: values if continuous, weights over the choices if discrete."""
        parts = list(zip(_flat_leaves(self.action), action))
        given = [
            action_features(leaf, tensors.merge_axes(value)) for leaf, value in parts if not leaf.discrete
        ]
        features = features._replace(vector=tf.concat([features.vector, *given], -1))
        if self.scores is None:
            return self.base.value(features)
        scored = zip(parts, parts_of(self.scores.distribution(features, None)))
        pairs = [(part.logits, weights) for (leaf, weights), part in scored if leaf.discrete]
        return self.base.value(features) + losses.weighted_scores(*zip(*pairs))


def _flat_leaves(action: Spec) -> list[Leaf]:
    """The action's leaves in the order of `tf.nest.flatten`."""
    return tf.nest.flatten(trees.map_leaves(lambda leaf, _: leaf, action, dense.default_sample(action)))


def _continuous_target(leaf: Leaf) -> float:
    half = (leaf.high.astype("float64") - leaf.low) / 2
    return float(np.log(half[(half > 0) & (half < 1e30)]).sum() - leaf.size)
