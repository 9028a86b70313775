"""From logs to a store: settles the names and the spaces, converts every column and checks every step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.wording import errors_in
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.store import Store, join, offsets_of
from tfrnnpolicy.logs import convert, ends, inference, sensors, validation
from tfrnnpolicy.logs.columns import Column, Where, count_rows, take_rows
from tfrnnpolicy.logs.joining import settle_names
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Finals, Log
from tfrnnpolicy.spaces import mask_tables, masks
from tfrnnpolicy.spaces.names import Names, checked_names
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


def build_store(logs: Sequence[Log], options: LoadOptions, source: str = "") -> tuple[Store, list[str]]:
    """The episodes of all `logs`, and notes on what was dropped, assumed or inferred."""
    notes: list[str] = []
    logs, names = settle_names([_with_masks_and_choices(log, options) for log in logs], options.choices)
    with errors_in(source):
        observation_space, action_space = _spaces(logs, options, names, notes)
        specs = observation_spec(observation_space), action_spec(action_space)
        kept = {leaf.name for spec in specs for leaf in leaves(spec)}
        names = checked_names({name: part for name, part in names.items() if name in kept}, *specs)
    stores = []
    for log, decided in zip(logs, ends.decide_ends(logs, options.time_limit)):
        with errors_in(log.source):
            stores.append(_store(log, decided, observation_space, action_space, names, options))
    return join(stores, [log.source for log in logs], names), _merged_notes(logs) + notes


def _with_masks_and_choices(log: Log, options: LoadOptions) -> Log:
    """The log with the action masks that apply, and with one-hot actions as choices."""
    with errors_in(log.source):
        if not count_rows(log.per_step()):
            raise ValueError("The log has no steps: expected at least one.")
        if options.drops_masks:
            log = dataclasses.replace(log, action_mask=None)
        elif log.action_mask is None:
            log = dataclasses.replace(log, action_mask=_mask_inside(log.observations))
        if isinstance(options.action_space, spaces.Discrete):
            actions = convert.one_hot_to_choices(log.actions, int(options.action_space.n), log.notes)
            log = dataclasses.replace(log, actions=actions)
    return log


def _spaces(logs: Sequence[Log], options: LoadOptions, names: Names, notes: list[str]) -> tuple[Any, Any]:
    def stated(name: str) -> Any:
        given = [getattr(holder, name) for holder in (options, *(log.declared for log in logs))]
        return next((space for space in given if space is not None), None)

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
    if options.drops_masks and isinstance(observation_space, spaces.Dict):
        observation_space = spaces.Dict([pair for pair in observation_space.items() if pair[0] != MASK_KEY])
    if action_space is None:
        first = logs[0]
        flat_mask = isinstance(first.action_mask, list | np.ndarray)
        width = np.size(first.action_mask[0]) if flat_mask and np.ndim(first.action_mask[0]) else None
        action_space = inference.infer_action_space(
            [log.actions for log in logs], width, first.declared.zero_based, notes
        )
        action_space = inference.with_choices(action_space, names, "action")
        notes.append(f"Inferred the action space {action_space}; `action_space=` overrides it.")
    return observation_space, action_space


def _store(
    log: Log,
    decided: ends.Ends,
    observation_space: Any,
    action_space: Any,
    names: Names,
    options: LoadOptions,
) -> Store:
    mask_shapes = _mask_shapes(log, action_spec(action_space))
    observation, action = observation_spec(observation_space), action_spec(action_space, mask_shapes)
    terminated, truncated, known_finals = decided
    last = np.flatnonzero(terminated | truncated)
    where = log.where or (lambda row: f"episode {np.searchsorted(last, row)}, row {row}")
    if isinstance(log.observations, Mapping) and isinstance(observation, Group):
        unused = [key for key in log.observations if key not in observation.children and key != MASK_KEY]
        if unused:
            log.notes.append(f"Left out the observation's keys {unused}, which are not in its space.")

    actions = convert.to_dense(action, log.actions, where)
    steps = {
        "observations": convert.to_dense(observation, log.observations, where),
        "actions": convert.to_env_scale(action, actions, options.action_scale, log.notes),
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
    if log.from_table:
        log.notes.extend(sensors.fault_notes(observation, steps["observations"], names, last, where))
        log.notes.extend(sensors.action_notes(action, steps["actions"], names, where))

    final_steps = last[:0] if known_finals is None else known_finals.steps
    finals = _finals(
        known_finals, observation, action, steps, lambda i: f"the end of {where(int(final_steps[i]))}"
    )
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
    return ends.cut_process(store, options.time_limit) if log.is_timed and options.time_limit else store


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
    return log.declared.mask_shapes


def _finals(known: Finals | None, observation: Spec, action: Spec, steps: Steps, where: Where) -> Steps:
    """The final observations and their masks, converted and checked."""
    if known is None or not len(known.steps):
        return {
            key: trees.take(steps[key], np.arange(0)) for key in ("observations", MASK_KEY) if key in steps
        }
    count_rows({"final steps": known.steps, "final observations": known.observations})
    finals = {"observations": convert.to_dense(observation, known.observations, where)}
    validation.check_values(observation, finals["observations"], where)
    if MASK_KEY in steps:
        logged = _mask_inside(known.observations) if known.action_mask is None else known.action_mask
        count_rows({"final steps": known.steps, "final masks": logged})
        unknown = np.ones((len(known.steps), steps[MASK_KEY].shape[1]), bool)
        finals[MASK_KEY] = unknown if logged is None else convert.to_mask(action, logged, where)
    return finals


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
