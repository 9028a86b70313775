"""What the two report pages share: number formats, Markdown tables, and filling them into a page."""

import math
import re
from collections.abc import Callable
from statistics import median

import harness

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


def fill(page: str, *parts: Callable[[], str]) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->` with the output of that part."""
    makers = {part.__name__: part for part in parts}

    def replace(match: re.Match) -> str:
        return f"<!-- {match[1]} -->\n{makers[match[1]]()}\n<!-- end -->"

    path = DOCS / page
    path.write_text(
        re.sub(r"<!-- (?!end)(\w+) -->.*?<!-- end -->", replace, path.read_text(), flags=re.DOTALL)
    )
