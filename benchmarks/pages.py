"""What the reports share: number formats, Markdown tables, learning curves, and filling a page."""

import math
import re
from collections.abc import Callable
from statistics import median

import harness
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = harness.HERE.parent / "docs"
OURS, PEER = "#1f6fb4", "#b0b0b0"


def number(value: float | None) -> str:
    if value is None or math.isinf(value):
        return "never"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(header: str, rows: list) -> str:
    lines = [header.split("|"), ["---"] * (header.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def middle(found: list[dict], key: str) -> float:
    return median(math.inf if run[key] is None else run[key] for run in found)


def panels(titles: list[str]) -> tuple[Figure, list[Axes]]:
    """A figure with room for one learning curve under each title."""
    rows = math.ceil(len(titles) / 3)
    figure = Figure(figsize=(10, 2.3 * rows + 0.3), dpi=100, layout="constrained")
    for index, title in enumerate(titles):
        axes = figure.add_subplot(rows, 3, index + 1)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("thousands of env steps", fontsize=10)
    figure.supylabel("return of training episodes", fontsize=10)
    return figure, figure.axes


def draw(axes: Axes, run: dict, **style: object) -> None:
    axes.plot([steps / 1e3 for steps in run["env_steps"]], run["curve"], **style)


def fill(page: str, *parts: Callable[[], str]) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->` with the output of that part."""
    makers = {part.__name__: part for part in parts}

    def replace(match: re.Match) -> str:
        if match[1] not in makers:
            return match[0]  # another report's
        return f"<!-- {match[1]} -->\n{makers[match[1]]()}\n<!-- end -->"

    path = DOCS / page
    path.write_text(
        re.sub(r"<!-- (?!end)(\w+) -->.*?<!-- end -->", replace, path.read_text(), flags=re.DOTALL)
    )
