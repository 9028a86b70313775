"""Recurrent models of what follows a step.

Each is a policy that clones the env: its "action" is the outcome.
"""

from __future__ import annotations

from collections.abc import Hashable

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import bar_verbosity, counted
from tfrnnpolicy.data.batch import Batch, Steps
from tfrnnpolicy.data.store import Store, offsets_of
from tfrnnpolicy.distributions import Categorical
from tfrnnpolicy.heads import Mixture
from tfrnnpolicy.logs.columns import marked
from tfrnnpolicy.logs.episodes import Episodes, store_of
from tfrnnpolicy.network.network import Unrolled
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.policy.variants import LSTMPolicy
from tfrnnpolicy.spaces.spec import Items, Leaf, action_spec, leaves, observation_spec, walk
from tfrnnpolicy.training.fit import Learner
from tfrnnpolicy.training.muon import Muon
from tfrnnpolicy.training.objective import Losses

_MOST_ENTRIES = 512
_UPDATES, _STEPS_PER_UPDATE, _LEAST_SEQUENCES = 1200, 1024, 4
# A controller acted on its whole history. A model that saw less of it would read the rest from the actions,
# and take what the controller knew for an effect of what it did. So episodes stay whole, or get a long
# burn-in.
_LONGEST_WHOLE, _SEQUENCE_LENGTH, _BURN_IN = 320, 128, 256
# The gradient of a well-predicted number grows as 1 / deviation, and would drown those of discrete outcomes.
_DISCRETE_WEIGHT = 50.0
_MOST_KEPT = 16  # models
_fitted: dict[tuple[Hashable, int], Policy] = {}


class Transitions:
    """How a log's steps become a model's inputs and outcomes, and back.

    A step's *view* is a dict of its observation's Boxes as one vector, `numbers`; its discrete entries,
    counted from 0, as `choices`; and its `allowed` actions. It has only the keys that the log needs.
    """

    def __init__(self, store: Store):
        self.store = store
        self.observation = observation_spec(store.observation_space)
        self._parts = leaves(self.observation)
        self._action_parts = leaves(action_spec(store.action_space))
        for node in walk(self.observation):
            if isinstance(node, Items) or (isinstance(node, Leaf) and node.size > _MOST_ENTRIES):
                raise ValueError(
                    f"No env can be learned for `{node.name}`: expected arrays of at most {_MOST_ENTRIES} "
                    "entries, and no lists. Judge the policy in an env, or by `val_action_error` and "
                    "`val_action_accuracy`."
                )
        if store.mask_shapes:
            raise ValueError(
                f"No env can be learned from masks that are tables, as those of {list(store.mask_shapes)} "
                "are. Judge the policy in an env, or by `val_action_accuracy`."
            )
        steps = store.in_order()
        self.steps, self.views = steps, self.view(steps)
        self.starts = offsets_of(store.lengths)[:-1]

    def view(self, steps: Steps) -> dict[str, np.ndarray]:
        found = _side_by_side(self._parts, steps["observations"])
        return found | ({"allowed": steps["action_mask"].astype(np.int32)} if "action_mask" in steps else {})

    def observations(self, view: Steps) -> Tree:
        """The inverse of `view`, with Boxes kept within their bounds."""
        arrays, used = [], {"numbers": 0, "choices": 0}
        for leaf in self._parts:
            kind = "choices" if leaf.discrete else "numbers"
            values = view[kind][:, used[kind] : used[kind] + leaf.size].reshape(-1, *leaf.shape)
            arrays.append(
                (values + leaf.low if leaf.discrete else np.clip(values, leaf.low, leaf.high)).astype(
                    leaf.dtype
                )
            )
            used[kind] += leaf.size
        return trees.unflatten(self.steps["observations"], arrays)

    def inputs(self, view: Steps, earlier: Steps, actions: Tree) -> Steps:
        """With the change since the `earlier` view, which is too small for a network to find by itself."""
        taken = {f"action {kind}": x for kind, x in _side_by_side(self._action_parts, actions).items()}
        return {
            **view,
            **taken,
            **({"change": view["numbers"] - earlier["numbers"]} if "numbers" in view else {}),
        }

    def logged_inputs(self) -> Steps:
        rows = np.arange(self.store.num_steps)
        earlier = trees.take(self.views, rows - ~marked(len(rows), self.starts))
        return self.inputs(self.views, earlier, self.steps["actions"])

    def episodes(self) -> Episodes:
        """What the models learn from. An episode is terminated here if its last outcome is not known."""
        store, count = self.store, self.store.num_steps
        last = self.starts + store.lengths - 1
        following = trees.take(self.views, np.arange(count) + ~marked(count, last))
        for name, values in self.view(store.finals).items():
            following[name][last[store.has_final]] = values
        if "numbers" in following:
            following["numbers"] -= self.views["numbers"]
        outcomes = {
            **following,
            "reward": self.steps["rewards"][:, None],
            "terminated": self.steps["terminated"].astype(np.int32),
        }
        inputs = self.logged_inputs()
        return Episodes.from_arrays(
            inputs,
            outcomes,
            np.zeros(count, np.float32),
            terminated=marked(count, last[~store.has_final]),
            truncated=marked(count, last[store.has_final]),
            observation_space=self.space_of(inputs),
            action_space=self.space_of(outcomes),
        )

    def space_of(self, values: Steps) -> spaces.Dict:
        def part(name: str) -> spaces.Space:
            parts = self._action_parts if name.startswith("action") else self._parts
            if name.endswith("choices"):
                return spaces.MultiDiscrete(np.concatenate([leaf.choices for leaf in parts if leaf.discrete]))
            if name in ("allowed", "terminated"):
                return spaces.MultiBinary(values[name].shape[1]) if name == "allowed" else spaces.Discrete(2)
            return spaces.Box(-np.inf, np.inf, values[name].shape[1:])

        return spaces.Dict({name: part(name) for name in values})


class _Cloner(Learner):
    def default_optimizer(self, learning_rate: float) -> Muon:
        return Muon(learning_rate)

    def compute_losses(self, batch: Batch, outputs: Unrolled) -> Losses:
        losses = Losses()
        for name, part in outputs.distribution.parts.items():
            is_known = name in ("reward", "terminated") or ~batch["terminated"]
            weight = _DISCRETE_WEIGHT if isinstance(part, Categorical) else 1.0
            losses.add(name, tf.where(is_known, -part.score(batch["actions"][name]), 0.0), weight)
        return losses


def ensemble(episodes: Episodes, members: int, seed: int, verbose: int) -> list[Policy]:
    """The models of `Transitions.episodes`. Those of the last few logs are kept, and not fitted again."""
    store = store_of(episodes)
    log = store.checksum(), store.num_steps, repr((store.observation_space, store.action_space)), _UPDATES
    keys: list[tuple[Hashable, int]] = [(log, seed + number) for number in range(members)]
    missing = [key for key in keys if key not in _fitted]
    bar = keras.utils.Progbar(len(missing), verbose=bar_verbosity(verbose), unit_name="model")
    if missing and verbose:
        print(
            f"Fitting {counted(len(missing), 'model')} of the logged env, to judge policies in.", flush=True
        )
        bar.update(0)
    for key in missing:
        _fitted[key] = _fit_model(episodes, key[1])
        bar.add(1)
    models = [_fitted.pop(key) for key in keys]
    _fitted.update(zip(keys, models))  # as the newest
    for key in list(_fitted)[:-_MOST_KEPT]:
        del _fitted[key]
    return models


def _fit_model(episodes: Episodes, seed: int) -> Policy:
    """One member of an ensemble, from `Transitions.episodes`. It leaves out a tenth of the episodes."""
    model = LSTMPolicy.from_episodes(episodes, action_head=Mixture(4), head_units=[64, 64], seed=seed)
    if len(episodes) >= 10:
        episodes = episodes.split(0.1, seed)[0]
    longest = int(episodes.lengths.max())
    length, burn_in = (longest, 0) if longest <= _LONGEST_WHOLE else (_SEQUENCE_LENGTH, _BURN_IN)
    real_steps = episodes.num_steps / (sequences := episodes.plan(length, 1).sequences)
    # Where lengths vary, a batch is mostly padding, and may hold up to twice the slots.
    slots = min(_STEPS_PER_UPDATE * length / real_steps, 2 * _STEPS_PER_UPDATE)
    size = min(max(int(slots // length), _LEAST_SEQUENCES), sequences)
    _Cloner(model, learning_rate=5e-3).fit(
        episodes,
        epochs=1,
        steps_per_epoch=_UPDATES,
        sequence_length=length,
        batch_size=size,
        burn_in=burn_in,
        seed=seed,
        verbose=0,
    )
    return model


def _side_by_side(parts: list[Leaf], values: Tree) -> dict[str, np.ndarray]:
    found: dict[str, list[np.ndarray]] = {}
    for leaf, array in zip(parts, trees.flatten(values)):
        flat = (array - leaf.low if leaf.discrete else array.astype(np.float32)).reshape(
            len(array), leaf.size
        )
        found.setdefault("choices" if leaf.discrete else "numbers", []).append(flat)
    return {kind: np.concatenate(arrays, 1) for kind, arrays in found.items()}
