"""From logs to a store: settles the spaces, converts every column and checks every step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy.data import boundaries, convert, inference
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.log import Column, Log, Where, count_rows, naming, take_rows
from tfrnnpolicy.data.store import Store, join
from tfrnnpolicy.spaces import dense, masks
from tfrnnpolicy.spaces.spec import MASK_KEY, Group, Spec, action_spec, holds_mask, observation_spec

_REWARD = dataclasses.replace(observation_spec(spaces.Box(-np.inf, np.inf, ())), name="reward")
_PER_STEP = (
    "observations",
    "actions",
    "rewards",
    "terminated",
    "truncated",
    "action_mask",
    "next_observations",
)
# Values are checked this many bytes at a time, so that the checks need little memory of their own.
_CHUNK_BYTES = 1 << 22


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the user states about a log. `Episodes.load` describes each."""

    observation_space: spaces.Space[Any] | None = None
    action_space: spaces.Space[Any] | None = None
    time_limit: int | None = None
    action_scale: str = "env"

    def __post_init__(self) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(self, name), spaces.Space | None):
                raise TypeError(
                    f"`{name}`: expected a Gymnasium space, such as `env.{name}`, got {space!r:.60}."
                )
        if self.time_limit is not None:
            object.__setattr__(self, "time_limit", checks.whole("time_limit", self.time_limit, "steps"))
        checks.one_of("action_scale", self.action_scale, convert.ACTION_SCALES)
        if self.action_scale != "env" and self.action_space is None:
            raise ValueError(
                f"`action_scale={self.action_scale!r}` needs the env's bounds: pass `action_space=`."
            )


def assemble(logs: Sequence[Log], settings: Settings, source: str = "") -> tuple[Store, list[str]]:
    """The episodes of all `logs`, and notes on what was dropped, assumed or inferred."""
    for log in logs:
        with naming(log.source):
            if not count_rows({name: getattr(log, name) for name in _PER_STEP}):
                raise ValueError("The log has no steps: expected at least one.")
            if log.action_mask is None:
                log.action_mask = _mask_inside(log.observations)
    notes: list[str] = []
    with naming(source):
        observation_space, action_space = _spaces(logs, settings, notes)
    stores = []
    for log in logs:
        with naming(log.source):
            stores.append(_store(log, observation_space, action_space, settings))
    return join(stores, [log.source for log in logs]), _merged_notes(logs) + notes


def _spaces(logs: Sequence[Log], settings: Settings, notes: list[str]) -> tuple[Any, Any]:
    def stated(name: str) -> Any:
        return next((s for holder in (settings, *logs) if (s := getattr(holder, name)) is not None), None)

    observation_space, action_space = stated("observation_space"), stated("action_space")
    if observation_space is None:
        inferred = inference.infer_observation_space([log.observations for log in logs])
        observation_space = inference.supported_part(inferred, notes)
        notes.append(
            f"Inferred the observation space {observation_space}; `observation_space=` overrides it."
        )
    else:
        observation_space = inference.supported_part(observation_space, notes)
    if action_space is None:
        first = logs[0]
        flat_mask = isinstance(first.action_mask, list | np.ndarray)
        width = np.size(first.action_mask[0]) if flat_mask and np.ndim(first.action_mask[0]) else None
        action_space = inference.infer_action_space([log.actions for log in logs], width, first.zero_based)
        notes.append(f"Inferred the action space {action_space}; `action_space=` overrides it.")
    return observation_space, action_space


def _store(log: Log, observation_space: Any, action_space: Any, settings: Settings) -> Store:
    observation, action = observation_spec(observation_space), action_spec(action_space)
    terminated, truncated = boundaries.label_ends(
        log, count_rows({"rewards": log.rewards}), settings.time_limit
    )
    last = np.flatnonzero(terminated | truncated)
    where = log.where or (lambda row: f"episode {np.searchsorted(last, row)}, row {row}")
    if log.next_observations is not None:
        log.final_steps, log.final_observations = last, take_rows(log.next_observations, last)
        log.next_observations = None
    if isinstance(log.observations, Mapping) and isinstance(observation, Group):
        unused = [key for key in log.observations if key not in observation.children and key != MASK_KEY]
        if unused:
            log.notes.append(f"Left out the observation's keys {unused}, which are not in its space.")

    actions = convert.to_dense(action, log.actions, where)
    steps = {
        "observations": convert.to_dense(observation, log.observations, where),
        "actions": convert.to_env_scale(action, actions, settings.action_scale, log.notes),
        "rewards": convert.to_dense(_REWARD, log.rewards, where),
        "terminated": terminated,
        "truncated": truncated,
    }
    if log.action_mask is not None:
        if not masks.choices(action):
            raise ValueError(f"The log has action masks, and {action_space} has no discrete part to mask.")
        steps["action_mask"] = convert.to_mask(action, log.action_mask, where)
    elif holds_mask(observation_space):
        raise ValueError(
            f"`observation_space` has the key {MASK_KEY!r}, and the log has no masks. "
            "Give them as `action_mask`, or take the key out of the space."
        )
    stride = max(1, _CHUNK_BYTES * len(terminated) // sum(array.nbytes for array in trees.flatten(steps)))
    for start in range(0, len(terminated), stride):
        _check_steps(observation, action, trees.take(steps, slice(start, start + stride)), start, where)

    final_steps = last[:0] if log.final_steps is None else log.final_steps
    finals = _finals(log, observation, action, steps, lambda i: f"the end of {where(int(final_steps[i]))}")
    offsets = np.concatenate([[0], last + 1])
    return Store(steps, offsets, np.isin(last, final_steps), finals, observation_space, action_space)


def _finals(log: Log, observation: Spec, action: Spec, steps: Steps, where: Where) -> Steps:
    count = 0 if log.final_steps is None else len(log.final_steps)
    if not count:
        return {
            key: trees.take(steps[key], np.arange(0)) for key in ("observations", MASK_KEY) if key in steps
        }
    count_rows({"final steps": log.final_steps, "final observations": log.final_observations})
    finals = {"observations": convert.to_dense(observation, log.final_observations, where)}
    _check_observations(observation, finals["observations"], np.ones(count, bool), where)
    if MASK_KEY in steps:
        logged = (
            _mask_inside(log.final_observations) if log.final_action_mask is None else log.final_action_mask
        )
        count_rows({"final steps": log.final_steps, "final masks": logged})
        unknown = np.ones((count, steps[MASK_KEY].shape[1]), bool)
        finals[MASK_KEY] = unknown if logged is None else convert.to_mask(action, logged, where)
    return finals


def _check_steps(observation: Spec, action: Spec, steps: Steps, start: int, where_in_log: Where) -> None:
    def where(row: int) -> str:
        return where_in_log(start + row)

    real = np.ones(len(steps["rewards"]), bool)
    _check_observations(observation, steps["observations"], real, where)
    dense.check_values(_REWARD, steps["rewards"], real, where)
    dense.check_values(action, steps["actions"], real, where)
    try:
        dense.check_values(action, steps["actions"], real, where, bounds=True)
    except ValueError as error:
        raise ValueError(
            f"{error} If actions were logged before the env's scaling, pass `action_scale=`."
        ) from None
    if MASK_KEY in steps:
        masks.check_choices(action, steps[MASK_KEY], real, where)
        masks.check_allowed(action, steps["actions"], steps[MASK_KEY], real, where)


def _check_observations(observation: Spec, values: Any, real: np.ndarray, where: Where) -> None:
    dense.check_lengths(observation, values, real, where)
    dense.check_values(observation, values, real, where)


def _mask_inside(observations: Column) -> Column:
    """The masks that dict observations carry, if they do."""
    if isinstance(observations, Mapping):
        return observations.get(MASK_KEY)
    first = observations[0] if isinstance(observations, list | np.ndarray) else None
    if isinstance(first, Mapping) and MASK_KEY in first:
        return [row.get(MASK_KEY) if isinstance(row, Mapping) else None for row in observations]
    return None


def _merged_notes(logs: Sequence[Log]) -> list[str]:
    """Each different note once, with the files that it is about when there are several."""
    sources: dict[str, list[str]] = {}
    for log in logs:
        for note in log.notes:
            sources.setdefault(note, []).append(log.source)
    if len(logs) == 1:
        return list(sources)
    return [
        f"{names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''}: {note}"
        for note, names in sources.items()
    ]
