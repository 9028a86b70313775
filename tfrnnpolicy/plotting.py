"""The learning curve of a call to `fit`."""

from __future__ import annotations

from typing import Any

from tfrnnpolicy import checks, files

_RETURNS = {"episode_return": "training episodes", "eval_return": "greedy evaluation"}
_LOSSES = {"loss": "training", "val_loss": "validation"}


def plot_history(history: Any, path: files.PathLike | None = None, *, title: str | None = None) -> Any:
    """Draws the return, and for logs the loss, and returns the Matplotlib figure.

    Args:
        history: What `fit` returned, or its `history` dict.
        path: If given, the picture is saved there, in the format of its suffix.
        title: The figure's title, shown as it is.
    """
    figures = checks.require("matplotlib.figure", "plot", "Plotting")
    logs = getattr(history, "history", history)
    online = "env_steps" in logs
    panels = {"return per episode": _RETURNS} | ({} if online else {"loss per step": _LOSSES})
    panels = {label: curves for label, curves in panels.items() if curves.keys() & logs.keys()}
    if not panels:
        raise ValueError(f"`history` holds neither a return nor a loss: its keys are {list(logs)}.")
    figure = figures.Figure(figsize=(6.4, 1 + 2.8 * len(panels)), dpi=130, layout="constrained")
    for axes, (label, curves) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items()):
        for key in filter(logs.get, curves):
            axes.plot(
                logs["env_steps"] if online else range(1, len(logs[key]) + 1),
                logs[key],
                ".-",
                label=curves[key],
            )
        axes.set(xlabel="env steps" if online else "epoch", ylabel=label)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params(axis="x", integer=True, nbins=6)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    if title:
        figure.suptitle(title, parse_math=False)
    if path is not None:
        with files.staged(path) as draft:
            figure.savefig(draft, format=draft.suffix[1:] or "png")
    return figure
