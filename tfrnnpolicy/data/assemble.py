"""From logs to a store: settles the spaces, converts every column and checks every step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy.data import boundaries, convert, inference, validation
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.log import Column, Log, Where, count_rows, naming, take_rows
from tfrnnpolicy.data.naming import settle_names
from tfrnnpolicy.data.store import Store, join, offsets_of
from tfrnnpolicy.spaces import mask_tables, masks
from tfrnnpolicy.spaces.names import Choice, Names, checked_names
from tfrnnpolicy.spaces.spec import (
    MASK_KEY,
    Group,
    MaskShapes,
    Spec,
    action_spec,
    holds_mask,
    leaves,
    observation_spec,
)

_PER_STEP = (
    "observations",
    "actions",
    "rewards",
    "terminated",
    "truncated",
    "action_mask",
    "next_observations",
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the user states about a log. `Episodes.load` describes each."""

    observation_space: spaces.Space[Any] | None = None
    action_space: spaces.Space[Any] | None = None
    time_limit: int | None = None
    action_scale: str = "env"
    choices: Mapping[str, Sequence[Choice]] | None = None
    drops_masks: bool = False

    def __post_init__(self) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(self, name), spaces.Space | None):
                raise TypeError(
                    f"`{name}`: expected a Gymnasium space, such as `env.{name}`, got {space!r:.60}."
                )
        if self.time_limit is not None:
            object.__setattr__(self, "time_limit", checks.whole("time_limit", self.time_limit, "steps"))
        object.__setattr__(self, "choices", _checked_choices(self.choices))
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
            if settings.drops_masks:
                log.action_mask = log.final_action_mask = None
            elif log.action_mask is None:
                log.action_mask = _mask_inside(log.observations)
            if isinstance(settings.action_space, spaces.Discrete):
                log.actions = convert.one_hot_to_choices(log.actions, int(settings.action_space.n), log.notes)
    notes: list[str] = []
    names = settle_names(logs, settings.choices or {})
    with naming(source):
        observation_space, action_space = _spaces(logs, settings, names, notes)
        specs = observation_spec(observation_space), action_spec(action_space)
        kept = {leaf.name for spec in specs for leaf in leaves(spec)}
        names = checked_names({name: part for name, part in names.items() if name in kept}, *specs)
    stores = []
    for log in logs:
        with naming(log.source):
            stores.append(_store(log, observation_space, action_space, names, settings))
    return join(stores, [log.source for log in logs], names), _merged_notes(logs) + notes


def _spaces(logs: Sequence[Log], settings: Settings, names: Names, notes: list[str]) -> tuple[Any, Any]:
    def stated(name: str) -> Any:
        return next((s for holder in (settings, *logs) if (s := getattr(holder, name)) is not None), None)

    observation_space, action_space = stated("observation_space"), stated("action_space")
    if observation_space is None:
        inferred = inference.infer_observation_space([log.observations for log in logs])
        observation_space = inference.supported_part(
            inference.with_choices(inferred, names, "observation"), notes
        )
        notes.append(
            f"Inferred the observation space {observation_space}; `observation_space=` overrides it."
        )
    else:
        observation_space = inference.supported_part(observation_space, notes)
        observation_space = _without_unlogged(observation_space, logs[0].observations, notes)
    if settings.drops_masks and isinstance(observation_space, spaces.Dict):
        observation_space = spaces.Dict([pair for pair in observation_space.items() if pair[0] != MASK_KEY])
    if action_space is None:
        first = logs[0]
        flat_mask = isinstance(first.action_mask, list | np.ndarray)
        width = np.size(first.action_mask[0]) if flat_mask and np.ndim(first.action_mask[0]) else None
        action_space = inference.infer_action_space([log.actions for log in logs], width, first.zero_based)
        action_space = inference.with_choices(action_space, names, "action")
        notes.append(f"Inferred the action space {action_space}; `action_space=` overrides it.")
    return observation_space, action_space


def _store(log: Log, observation_space: Any, action_space: Any, names: Names, settings: Settings) -> Store:
    mask_shapes = _mask_shapes(log, action_spec(action_space))
    observation, action = observation_spec(observation_space), action_spec(action_space, mask_shapes)
    count = count_rows({"rewards": log.rewards})
    # A process runs on past its time limit, so it is cut there only once its observations are converted.
    time_limit = None if log.is_timed else settings.time_limit
    if log.next_observations is not None:
        boundaries.cut_at_jumps(log, count, time_limit)
    terminated, truncated = boundaries.label_ends(log, count, time_limit)
    last = np.flatnonzero(terminated | truncated)
    where = log.where or (lambda row: f"episode {np.searchsorted(last, row)}, row {row}")
    if log.next_observations is not None:
        log.final_steps, log.final_observations = last, take_rows(log.next_observations, last)
        log.next_observations = None
    if (
        log.from_table
        and not log.is_timed
        and boundaries.are_next_starts(log.final_observations, log.observations, last)
    ):
        log.final_steps = log.final_observations = None
        log.notes.append(
            "Dropped the final observations: each is the first of the next episode, as after a reset."
        )
    if isinstance(log.observations, Mapping) and isinstance(observation, Group):
        unused = [key for key in log.observations if key not in observation.children and key != MASK_KEY]
        if unused:
            log.notes.append(f"Left out the observation's keys {unused}, which are not in its space.")

    actions = convert.to_dense(action, log.actions, where)
    steps = {
        "observations": convert.to_dense(observation, log.observations, where),
        "actions": convert.to_env_scale(action, actions, settings.action_scale, log.notes),
        "rewards": convert.to_dense(validation.REWARD, log.rewards, where),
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
    validation.check_steps(observation, action, steps, where, from_table=log.from_table)

    final_steps = last[:0] if log.final_steps is None else log.final_steps
    finals = _finals(log, observation, action, steps, lambda i: f"the end of {where(int(final_steps[i]))}")
    lengths = np.diff(last, prepend=-1)
    starts, has_final = offsets_of(lengths)[:-1], np.isin(last, final_steps)
    store = Store(
        steps,
        starts,
        lengths,
        has_final,
        finals,
        observation_space,
        action_space,
        names,
        log.is_timed,
        mask_shapes,
    )
    if log.is_timed and settings.time_limit:
        age = np.arange(count) - np.repeat(starts, lengths)
        return store.cut(np.flatnonzero(age % settings.time_limit == 0))
    return store


def _without_unlogged(space: Any, observations: Column, notes: list[str]) -> spaces.Space[Any]:
    """Few formats can hold a Graph or a OneOf, so a log may lack those keys of its env's space."""
    logged = observations[0] if isinstance(observations, list) else observations
    if not (isinstance(space, spaces.Dict) and isinstance(logged, Mapping)):
        return space
    absent = [
        key
        for key, part in space.items()
        if isinstance(part, spaces.Graph | spaces.OneOf) and key not in logged
    ]
    notes += [f"Dropped `observation/{key}`, which the log lacks." for key in absent]
    return spaces.Dict([pair for pair in space.items() if pair[0] not in absent])


def _mask_shapes(log: Log, action: Spec) -> MaskShapes:
    if isinstance(log.action_mask, list):
        return mask_tables.shapes_in(action, log.action_mask[0])
    if isinstance(log.action_mask, Mapping | tuple):
        return mask_tables.shapes_in(action, take_rows(log.action_mask, np.array([0])), 1)
    return log.mask_shapes


def _finals(log: Log, observation: Spec, action: Spec, steps: Steps, where: Where) -> Steps:
    count = 0 if log.final_steps is None else len(log.final_steps)
    if not count:
        return {
            key: trees.take(steps[key], np.arange(0)) for key in ("observations", MASK_KEY) if key in steps
        }
    count_rows({"final steps": log.final_steps, "final observations": log.final_observations})
    finals = {"observations": convert.to_dense(observation, log.final_observations, where)}
    validation.check_values(observation, finals["observations"], where)
    if MASK_KEY in steps:
        logged = (
            _mask_inside(log.final_observations) if log.final_action_mask is None else log.final_action_mask
        )
        count_rows({"final steps": log.final_steps, "final masks": logged})
        unknown = np.ones((count, steps[MASK_KEY].shape[1]), bool)
        finals[MASK_KEY] = unknown if logged is None else convert.to_mask(action, logged, where)
    return finals


def _checked_choices(choices: Any) -> dict[str, list[Choice]]:
    if not isinstance(choices, Mapping | None):
        raise TypeError(f"`choices`: expected a dict such as {{'action': [-10, 10]}}, got {choices!r:.60}.")
    checked = {}
    for name, given in (choices or {}).items():
        listed = [getattr(x, "item", lambda x=x: x)() for x in given] if np.ndim(given) == 1 else []
        if not listed or len(set(listed)) < len(listed):
            raise ValueError(f"`choices[{name!r}]`: expected a list of different values, got {given!r:.60}.")
        checked[name] = listed
    return checked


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
