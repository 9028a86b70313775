"""Learning curves, and the curve of how much a policy remembers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from tfrnnpolicy._internal import checks, files

Logs = Mapping[str, Sequence[float]]
History: TypeAlias = keras.callbacks.History | Logs
Runs: TypeAlias = History | Sequence[History]

_RETURNS = {
    "episode_return": "training episodes",
    "eval_return": "evaluation",
    "estimated_return": "estimated from the logs",
}
_LOSSES = {"loss": "training", "val_loss": "validation"}


def plot_history(
    history: Runs | Mapping[str, Runs],
    path: files.PathLike | None = None,
    *,
    title: str | None = None,
    keys: Sequence[str] | None = None,
) -> Any:
    """Draws metrics against env steps or epochs, and returns the Matplotlib figure.

    Args:
        history: What `fit` returned, or its `history` dict. For a list of them, as of several seeds, the line
            is their median and a band spans them all. A dict of either draws each under its own label.
        path: If given, the picture is saved there, in the format of its suffix.
        title: The figure's title, shown as it is.
        keys: The logs to draw, each in a panel of its own. By default the return, and on logs the loss.
    """
    groups = _groups(history)
    runs = [run for group in groups.values() for run in group]
    online = all("env_steps" in run for run in runs)
    known = [key for key in runs[0] if all(key in run for run in runs)]
    panels = _default_panels(runs, known, online) if keys is None else _chosen_panels(keys, known)
    figure, grid = _figure(len(panels))
    for axes, (label, curves) in zip(grid, panels.items()):
        for key, name in curves.items():
            for group_label, group in groups.items():
                _draw(axes, group, key, _curve_label(group_label, name, len(curves)), online)
        axes.set_xlabel("env steps" if online else "epoch")
        axes.set_ylabel(label, parse_math=False)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params(axis="x", integer=True, nbins=6)
        if keys is None or len(curves) > 1 or len(runs) > 1 or None not in groups:
            _legend(axes)
    return _finished(figure, path, title)


def plot_memory(
    intact: tuple[float, float],
    wiped: Mapping[int, tuple[float, float]],
    path: files.PathLike | None,
    title: str | None,
) -> Any:
    """Draws returns, each a mean and its standard error, against the steps between wipes of the memory."""
    figure, (axes,) = _figure(1)
    means, errors = zip(*wiped.values())
    axes.errorbar(list(wiped), means, errors, fmt="o-", capsize=3, label="memory wiped")
    axes.axhline(intact[0], color="C1", linestyle="--", label="memory intact")
    axes.axhspan(intact[0] - intact[1], intact[0] + intact[1], color="C1", alpha=0.15, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(wiped), [f"{steps:,}" for steps in wiped])
    axes.set(xlabel="steps between wipes", ylabel="return per episode")
    # With zero in view, a flat curve looks flat.
    axes.update_datalim([(1, 0)])
    axes.autoscale(axis="y")
    axes.legend(frameon=False)
    return _finished(figure, path, title)


class ActionPanel(NamedTuple):
    """One entry of the action over time, and the names of its choices if it has any."""

    label: str
    logged: np.ndarray
    predicted: np.ndarray
    choices: Sequence[object] | None


def plot_action_panels(panels: Sequence[ActionPanel], path: files.PathLike | None) -> Any:
    figure, grid = _figure(len(panels))
    for axes, panel in zip(grid, panels):
        axes.plot(panel.logged, color="0.6", drawstyle="steps-mid", label="logged")
        axes.plot(panel.predicted, linewidth=1, drawstyle="steps-mid", label="policy")
        axes.set_xlabel("step")
        axes.set_ylabel(panel.label, parse_math=False)
        if panel.choices:
            axes.set_yticks(range(len(panel.choices)), map(str, panel.choices), parse_math=False)
    figure.legend(*grid[0].get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=2)
    return _finished(figure, path, None)


def epochs_of(run: Logs, key: str) -> np.ndarray:
    """The epoch, from 1, of each of a metric's values. With `validation_freq`, some skip epochs."""
    count = len(run[key])
    epochs = max(map(len, run.values()))
    stride = epochs // count if key.startswith("val_") and count else 1
    return stride * np.arange(1, count + 1)


def check_path(path: files.PathLike) -> None:
    """Raises now what drawing to `path` would raise after the work is done."""
    formats = _figure(1)[0].canvas.get_supported_filetypes()
    checks.one_of(f"the suffix of {path}", files.local_path(path).suffix[1:].lower() or "png", formats)
    files.check_writable("path", path)


def _groups(history: Any) -> dict[str | None, list[Logs]]:
    """The metrics of each run, by their group's label. Runs that were given no label are under None."""

    def listed(runs: Any) -> list[Any]:
        return list(runs) if isinstance(runs, Sequence) else [runs]

    # A single run's logs are a dict too, but of numbers.
    is_labelled = isinstance(history, Mapping) and any(
        isinstance(run, keras.callbacks.History | Mapping)
        for runs in history.values()
        for run in listed(runs)
    )
    given = {str(label): runs for label, runs in history.items()} if is_labelled else {None: history}
    groups: dict[str | None, list[Logs]] = {}
    for label, runs in given.items():
        groups[label] = [
            run.history if isinstance(run, keras.callbacks.History) else run for run in listed(runs)
        ]
        if not groups[label] or not all(isinstance(run, Mapping) for run in groups[label]):
            name = "`history`" if label is None else f"`history[{label!r}]`"
            found = f"{runs!r:.80}" if groups[label] else "an empty list"
            raise ValueError(f"{name} is {found}: expected what one or more calls to `fit` returned.")
    return groups


def _curve_label(group: str | None, curve: str, curves_in_panel: int) -> str:
    if group is None:
        return curve
    return group if curves_in_panel == 1 else f"{group}, {curve}"


def _legend(axes: Any) -> None:
    """Shows each label as it is. Matplotlib would read "$" as mathematics, and skip a leading "_"."""
    legend = axes.legend(axes.lines, [""] * len(axes.lines), frameon=False)
    for text, line in zip(legend.get_texts(), axes.lines):
        text.set(text=line.get_label(), parse_math=False)


def _default_panels(runs: list[Logs], known: list[str], online: bool) -> dict[str, dict[str, str]]:
    panels = {"return per episode": _RETURNS}
    if not online:
        panels["loss per step"] = _LOSSES
    elif "reward_per_step" in known and np.isnan(runs[0]["episode_return"]).all():
        panels = {"reward per step": {"reward_per_step": "training"}}  # no episode has ended
    drawn = {label: {key: curves[key] for key in curves if key in known} for label, curves in panels.items()}
    if not any(drawn.values()):
        raise ValueError(f"`history` holds neither a return nor a loss: its keys are {known}.")
    return {label: curves for label, curves in drawn.items() if curves}


def _chosen_panels(keys: Sequence[str], known: list[str]) -> dict[str, dict[str, str]]:
    panels = {}
    for key in checks.names("keys", keys):
        panels[key] = {checks.one_of("keys", key, known): "training"}
        if f"val_{key}" in known:
            panels[key][f"val_{key}"] = "validation"
    if not panels:
        raise ValueError(f"`keys` is empty: expected some of {known}.")
    return panels


def _draw(axes: Any, runs: list[Logs], key: str, name: str, online: bool) -> None:
    curves = []
    for run in runs:
        values = np.asarray(run[key], float)
        places = np.asarray(run["env_steps"]) if online else epochs_of(run, key)
        logged = ~np.isnan(values)
        curves.append((places[len(places) - len(values) :][logged], values[logged]))
    if len(runs) == 1 or not all(len(places) for places, _ in curves):
        for places, values in curves:
            axes.plot(places, values, ".-", label=name)
        return
    # Runs log at different places, and may stop early: they are compared where all of them have a value.
    start, end = max(places[0] for places, _ in curves), min(places[-1] for places, _ in curves)
    shared = np.unique(np.clip(curves[0][0], start, end))
    table = np.array([np.interp(shared, *curve) for curve in curves])
    (line,) = axes.plot(
        shared, np.median(table, 0), ".-", label=f"{name}: median and range of {len(runs)} runs"
    )
    axes.fill_between(shared, table.min(0), table.max(0), color=line.get_color(), alpha=0.2, linewidth=0)


def _figure(panels: int) -> tuple[Any, list[Any]]:
    figures = checks.require("matplotlib.figure", "plot", "Plotting")
    columns = 1 if panels < 4 else 2
    rows = -(-panels // columns)
    figure = figures.Figure(figsize=(1.6 + 4.8 * columns, 1 + 2.8 * rows), dpi=130, layout="constrained")
    grid = [figure.add_subplot(rows, columns, number + 1) for number in range(panels)]
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, grid


def _finished(figure: Any, path: files.PathLike | None, title: str | None) -> Any:
    if title:
        figure.suptitle(title, parse_math=False)
    if path is not None:
        with files.staged(path) as draft:
            figure.savefig(draft, format=draft.suffix[1:] or "png")
    return figure
