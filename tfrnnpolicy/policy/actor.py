"""The caller of a policy, live or exported, for one episode or for many. It works without TensorFlow."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import checks, files, trees
from tfrnnpolicy._internal.seeds import sampling_generator
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.export import runtime
from tfrnnpolicy.export.signature import GREEDY, OPTIONAL_OUTPUTS, SAMPLE
from tfrnnpolicy.policy import null_rows
from tfrnnpolicy.policy.episode_state import EpisodeState, StateLayout
from tfrnnpolicy.policy.recorder import Recorder, finite_rows
from tfrnnpolicy.spaces import conversion, dense
from tfrnnpolicy.spaces.familiar import Familiar
from tfrnnpolicy.spaces.interface import FLAG, REWARD
from tfrnnpolicy.spaces.named_columns import in_space_structure

if TYPE_CHECKING:
    from tfrnnpolicy.policy.policy import Policy

_LATER, _ONE_ROW = np.zeros(1, bool), np.ones(1, bool)
_FIRST_ACTION_IS_FREE = (
    "`max_action_change` does not limit an episode's first action, whatever `previous_action` is. To go on "
    "from that, discard this action, and pass the same `previous_action` on the episode's next step."
)


class _ServedParts(NamedTuple):
    action: Any
    state: np.ndarray
    valid: np.ndarray


class Served(_ServedParts):
    """What `Actor.act` gives for B episodes. It unpacks into the first three.

    Attributes:
        action: `[B, ...]`, ready for a vector env.
        state: Float32 `[B, state_size]`, for each episode's next call.
        valid: Bool `[B]`; all true unless `strict` is off.
        unfamiliar: Bool `[B]`, true where some continuous entry of the observation lies outside the range
            that training saw.
        log_prob: `[B]`, of the action. It is None for an export with `batch_size=1`.
        value: `[B]`, the critic's estimate. It is None for such an export too, and with `critic_keys`.
        probabilities: `[B, choices]`, from an export with `probabilities=True`; else None.
    """

    unfamiliar: np.ndarray
    log_prob: np.ndarray | None
    value: np.ndarray | None
    probabilities: np.ndarray | None


class Actor:
    """Serves a policy.

    For one episode at a time, call the actor, which keeps the state, and `reset` it as each episode starts.
    For many at once, use `act`, which takes their states and gives the next ones.

    Args:
        policy: A `Policy`, whose later training it follows, or the path of an export in any format. In a
            folder of versions it takes the highest. Critic-only keys are not needed.
        greedy: Whether to take the likeliest action. A live policy and a SavedModel can also sample.
        seed: Seeds the sampling.
        record: A folder, to which every valid step is appended, and which `Episodes.load` opens. Pass
            `previous_reward` on each step to record the rewards too.
    """

    def __init__(
        self,
        policy: Policy | files.PathLike,
        *,
        greedy: bool = True,
        seed: int | None = None,
        record: files.PathLike | None = None,
    ):
        self._runner = runtime.load(policy) if isinstance(policy, str | os.PathLike) else _live_runner(policy)
        self._runner.prepare(GREEDY if greedy else SAMPLE)
        self._interface = self._runner.interface
        self._layout = StateLayout(self._runner, records=record is not None)
        self._random = None if greedy else sampling_generator(seed)
        self._recorder = None if record is None else Recorder(record, self._runner)
        self._familiar = Familiar(self._interface, self._runner.familiar_ranges())
        self._has_warned = False
        self._episode = self._layout.unpack(self.initial_state(1))

    @property
    def version(self) -> int | None:
        """The export's `version`, which is its folder's name; None if it has none, and for a live policy."""
        return self._runner.version

    @property
    def observation_space(self) -> gym.Space[Any]:
        return self._interface.observation_space

    @property
    def action_space(self) -> gym.Space[Any]:
        return self._interface.action_space

    @property
    def state(self) -> np.ndarray:
        """A copy of the present episode's state, float32 `[state_size]`. Assign one to go on from it.

        It is a row of the states that `act` takes and gives.
        """
        return self._layout.pack(self._episode)[0]

    @state.setter
    def state(self, state: ArrayLike) -> None:
        rows = self._layout.checked(state, batched=False)[None].copy()
        self._check_states(rows, lambda _: "this episode")
        self._episode = self._layout.unpack(rows)

    def initial_state(self, batch_size: int) -> np.ndarray:
        """The states of episodes that are about to start: float32 zeros, `[batch_size, state_size]`."""
        return np.zeros((checks.whole("batch_size", batch_size, "episodes"), self._layout.size), "float32")

    def reset(
        self, *, observation: Any = None, reward: float | None = None, terminated: bool = False
    ) -> None:
        """Forgets the episode so far. The arguments tell a `record` how that episode ended.

        Args:
            observation: What the last action led to.
            reward: What the last action earned.
            terminated: Whether the episode reached a terminal state, and was not merely cut short.
        """
        if observation is not None or reward is not None or terminated:
            if self._recorder is None:
                warn("`reset` was told how the episode ended, and only an `Actor` with `record` uses that.")
            else:
                end = {"terminated": np.array([bool(terminated)]), **self._history(None, reward)}
                if observation is not None:
                    member = in_space_structure(self._interface, observation, 0)
                    end["observations"] = dense.from_samples(self._interface.observation, [member])
                self._recorder.add_ends(self._episode.place, end, _ONE_ROW)
        self._refresh_familiar()
        self._has_warned = False
        self._episode = self._layout.unpack(self.initial_state(1))

    def __call__(
        self,
        observation: Any,
        *,
        action_mask: Any = None,
        previous_action: Any = None,
        previous_reward: Any = None,
    ) -> Any:
        """The action for `env.step`. A call that raises leaves the memory as it was.

        An episode's first observation that is unlike the training data gets a warning. `act` flags each one.

        Args:
            observation: As one env gives it, without a batch axis; or a dict by the log's column names.
            action_mask: Its mask, if actions are masked and the observation does not hold it.
            previous_action: What the env executed last, if the policy uses it; by default our last action.
            previous_reward: What the env paid last, if the policy uses it. Not needed on a first step.
        """
        interface, episode = self._interface, self._episode
        observation = in_space_structure(interface, observation, 0)
        inputs = {
            "observations": dense.from_samples(interface.observation, [observation]),
            "state": episode.memory,
            "is_first": episode.is_first,
        }
        if interface.masked or action_mask is not None:
            inputs["action_mask"] = self._mask(observation, action_mask)
        if interface.takes_previous_action:
            if episode.is_first[0] and previous_action is not None and interface.max_action_change:
                warn(_FIRST_ACTION_IS_FREE)
            own = episode.is_first[0] or previous_action is None
            inputs["previous_action"] = (
                episode.action if own else dense.from_samples(interface.action, [previous_action])
            )
        if interface.previous_reward:
            reward = 0.0 if episode.is_first[0] else previous_reward
            if reward is None:
                raise ValueError(
                    "This policy uses `previous_reward`, and none was given. Pass the last step's reward."
                )
            inputs["previous_reward"] = dense.from_samples(REWARD, [reward])
        outputs = self._run(inputs)
        # The step checks values faster than Python could, so they are looked at only to word an error.
        if not outputs["valid"][0]:
            if self._recorder is not None:  # The plant may go on without this step.
                self._recorder.add_ends(
                    episode.place, self._history(previous_action, previous_reward), _ONE_ROW
                )
                self._episode = episode._replace(place=np.zeros_like(episode.place))
            self._refuse(inputs, ~outputs["valid"], lambda _: "this step")
        if not self._has_warned and (entry := self._familiar.describe(inputs["observations"], 1)):
            self._has_warned = True
            warn(
                f"The observation is unlike those that the policy was trained on: {entry}. Check that input."
            )
        place = episode.place
        if self._recorder is not None:
            history = {} if episode.is_first[0] else self._history(previous_action, previous_reward)
            place = self._recorder.add_steps(place, _recorded(inputs, outputs) | history, _ONE_ROW)
        self._episode = EpisodeState(_LATER, outputs["next_state"], outputs["action"], place)
        return dense.to_samples(interface.action, outputs["action"])[0]

    def act(
        self,
        observation: Any,
        state: ArrayLike,
        *,
        is_first: Any = None,
        action_mask: Any = None,
        previous_action: Any = None,
        previous_reward: Any = None,
        terminated: Any = None,
        strict: bool = True,
    ) -> Served:
        """One step of each of B episodes. The actor keeps nothing, so each call may hold other episodes.

        Args:
            observation: `[B, ...]` as a vector env gives it, or a list of B observations. Either may be
                keyed by the log's column names.
            state: `[B, state_size]`, or a list of B rows: each from `initial_state`, or from the last call
                that its episode was in.
            is_first: `[B]`, true where an episode starts and its row of `state` is to be ignored. A row from
                `initial_state` starts one without this.
            action_mask: `[B, choices]`, if actions are masked and the observations do not hold the masks.
            previous_action: `[B, ...]`, what each env executed last, if the policy uses it; by default the
                action that came with each state.
            previous_reward: `[B]`, what each env paid last, if the policy uses it. Where `is_first`, only a
                `record` uses it, as the last reward of the episode that has ended.
            terminated: `[B]`, for a `record`: where `is_first`, whether that episode reached a terminal
                state.
            strict: Whether a row with bad values raises `ValueError`. Otherwise its `valid` is false, its
                action means nothing and its state is kept. Wrong shapes always raise.
        """
        interface, layout = self._interface, self._layout
        given_rows = layout.checked(state, batched=True)
        rows = _restarted(given_rows, is_first)
        before = layout.unpack(rows)
        expects_limit = interface.max_action_change and previous_action is not None and is_first is not None
        if expects_limit and (before.is_first & ~_flags("is_first", is_first, rows)).any():
            warn(
                f"A row from `initial_state` starts an episode, whatever `is_first` is. "
                f"{_FIRST_ACTION_IS_FREE}"
            )
        given = {
            "observations": in_space_structure(interface, observation, 1),
            "action_mask": action_mask,
            "previous_action": before.action if previous_action is None else previous_action,
            "previous_reward": previous_reward,
        }
        if previous_reward is None and before.is_first.all():
            given["previous_reward"] = np.zeros(len(rows), "float32")
        unreadable = np.zeros(len(rows), bool)
        try:
            inputs = self._dense(given, len(rows))
        except (ValueError, TypeError):
            if strict or not (unreadable := null_rows.unreadable(interface, given, len(rows))).any():
                raise
            inputs = null_rows.dense_without(interface, given, unreadable)
        inputs["is_first"] = before.is_first
        outputs = self._run(inputs | {"state": before.memory})
        valid = outputs["valid"] & ~layout.foreign(rows) & ~unreadable
        if strict and not valid.all():
            self._check_states(rows, "row {}".format)
            self._refuse(inputs, ~valid, "row {}".format)
        places = before.place
        if self._recorder is not None:
            history = self._history(previous_action, previous_reward, len(rows))
            ends = history | (
                {}
                if terminated is None
                else {"terminated": _flags("terminated", terminated, rows) & before.is_first}
            )
            has_ended = (before.is_first | ~valid) & ~layout.foreign(given_rows) & bool(ends)
            self._recorder.add_ends(layout.unpack(given_rows).place, ends, has_ended)
            places = self._recorder.add_steps(places, _recorded(inputs, outputs) | history, valid)
        elif terminated is not None:
            warn("`act` was given `terminated`, and only an `Actor` with `record` uses that.")
        following = layout.pack(
            EpisodeState(np.zeros(len(rows), bool), outputs["next_state"], outputs["action"], places)
        )
        action = outputs["action"]
        if not valid.all():
            following[~valid] = rows[~valid]
            following[~valid, layout.size - places.shape[1] :] = 0
            action = self._with_own_stand_ins(action, inputs, before, unreadable)
        served = Served(dense.to_space_dtypes(interface.action, action), following, valid)
        self._refresh_familiar()
        served.unfamiliar = self._familiar.unfamiliar(inputs["observations"], len(rows)) | unreadable
        served.log_prob, served.value, served.probabilities = map(outputs.get, OPTIONAL_OUTPUTS)
        return served

    def _with_own_stand_ins(
        self, action: Tree, inputs: Mapping[str, Any], before: EpisodeState, unreadable: np.ndarray
    ) -> Tree:
        """An unreadable row ran on another's inputs. Its stand-in is, under a limit, its last action."""
        stand_in, replaced = dense.default_sample(self._interface.action), unreadable
        if self._interface.max_action_change:
            stand_in = _where(before.is_first, stand_in, before.action)
            replaced = unreadable | (~finite_rows(inputs["previous_action"]) & ~before.is_first)
        return _where(replaced, stand_in, action)

    def _refresh_familiar(self) -> None:
        """A live policy may have been trained since."""
        if self._runner.format == "live":
            self._familiar = Familiar(self._interface, self._runner.familiar_ranges())

    def _history(self, action: Any, reward: Any, rows: int | None = None) -> dict[str, Any]:
        """For a record: the last action and reward, `[B, ...]`, as far as the caller gave them."""
        history = {}
        for name, spec, value in (
            ("previous_action", self._interface.action, action),
            ("previous_reward", REWARD, reward),
        ):
            if value is None:
                continue
            if rows is None:
                history[name] = dense.from_samples(spec, [value])
                continue
            history[name] = dense.dense(spec, null_rows.with_nans(value), 1)
            if len(trees.flatten(history[name])[0]) != rows:
                raise ValueError(f"`{name}`: expected one for each of the {rows} observations.")
        return history

    def _dense(self, given: dict[str, Any], count: int) -> dict[str, Any]:
        """The inputs of `act` as dense arrays, which must have a row for each of `count` states."""
        inputs = conversion.to_dense(self._interface, given, 1)
        if len(inputs["is_first"]) != count:
            raise ValueError(
                f"`state` has {count} rows: expected one for each of the {len(inputs['is_first'])} "
                "observations."
            )
        return inputs

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if self._random is not None:
            inputs["seed"] = self._random.integers(2**31, size=(len(inputs["state"]), 2), dtype="int32")
        return self._runner.run(inputs)

    def _mask(self, observation: Any, given: Any) -> np.ndarray:
        interface = self._interface
        if not interface.masked:
            raise ValueError(
                "`action_mask` was given to a policy that takes none. "
                "Build the policy with `masked_actions=True`."
            )
        if given is None and interface.mask_in_observation and isinstance(observation, Mapping):
            given = observation.get(interface.mask_key)
        if given is None:
            raise ValueError(
                "This policy uses `action_mask`, and none was given. "
                "Pass the mask that came with the observation."
            )
        return interface.dense_mask(given, 0)[None]

    def _check_states(self, rows: np.ndarray, where: Callable[[int], str]) -> None:
        if (damaged := ~np.isfinite(rows).all(1)).any():
            raise ValueError(
                f"The `state` of {where(int(damaged.argmax()))} holds NaN or infinity, which no actor gives. "
                "Start that episode again, from `initial_state`."
            )
        if (foreign := self._layout.foreign(rows)).any():
            raise ValueError(
                f"The `state` of {where(int(foreign.argmax()))} was made by other weights than this "
                "export's. Finish that episode with the version that began it, or start it again."
            )

    def _refuse(self, inputs: dict[str, Any], bad: np.ndarray, where: Callable[[int], str]) -> NoReturn:
        self._interface.check(inputs, bad, where)
        self._interface.check_choices(inputs, bad, where)
        raise ValueError(
            f"The policy gives NaN or infinity at {where(int(bad.argmax()))}, for an observation that is "
            "itself finite. Look for huge values in it, and check that training has not diverged."
        )


def _recorded(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
    seen = {name: inputs.get(name) for name in ("observations", "action_mask")}
    return seen | {"actions": outputs["action"]}


def _where(rows: np.ndarray, chosen: Tree, otherwise: Tree) -> Tree:
    def pick(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(rows.reshape(-1, *[1] * (other.ndim - 1)), one, other)

    return trees.map_tree(pick, chosen, otherwise)


def _flags(name: str, given: Any, rows: np.ndarray) -> np.ndarray:
    flags = dense.dense(FLAG, given, 1) != 0
    if len(flags) != len(rows):
        raise ValueError(f"`{name}` has {len(flags)} rows: expected {len(rows)}, as in `state`.")
    return flags


def _restarted(rows: np.ndarray, is_first: Any) -> np.ndarray:
    """The states, with those of the episodes that start now set to the initial one."""
    if is_first is None:
        return rows
    starts = _flags("is_first", is_first, rows)
    return np.where(starts[:, None], np.float32(0), rows) if starts.any() else rows


def _live_runner(policy: object) -> runtime.Runner:
    if not checks.missing_dependencies():
        from tfrnnpolicy.export.live import live_runner
        from tfrnnpolicy.policy.policy import Policy, acting_of

        if isinstance(policy, Policy):
            return live_runner(acting_of(policy))
    raise TypeError(
        f"`policy`: expected a Policy or the path of an export, got {policy!r:.80}. "
        "For a learner, pass its `.policy`."
    )
