"""The programs in the manuals of earlier releases, and their examples, run unchanged.

They are read from git's history, and take about as long as the slow tests. So pytest collects this file only
when it is named, as `make test-releases` does. A program that today's manual still holds is left out.
"""

import math
import subprocess
from pathlib import Path

import pytest
from manual import ROOT, code_of, run_example, run_page

RELEASES = {"0.1": "a020d94", "0.2": "017d567"}


def git(*words):
    return subprocess.run(["git", *words], cwd=ROOT, check=True, capture_output=True, text=True).stdout


def changed_programs(folders, suffix, program_of):
    """A parameter `(name, program)` for each program, in the last release that held it in that form."""
    seen = {program_of(path.read_text()) for folder in folders for path in (ROOT / folder).glob(f"*{suffix}")}
    for version, commit in reversed(RELEASES.items()):
        for name in git("ls-tree", "--name-only", commit, *(f"{folder}/" for folder in folders)).split():
            program = program_of(git("show", f"{commit}:{name}")) if name.endswith(suffix) else ""
            if program and program not in seen:
                seen.add(program)
                yield pytest.param(Path(name).stem, program, id=f"{version}-{name}")


@pytest.mark.parametrize(
    ("name", "program"), list(changed_programs([".", "docs", "saved_models"], ".md", code_of))
)
def test_a_released_page_runs(name, program, tmp_path, monkeypatch):
    assert "trp" in run_page(program, tmp_path, monkeypatch)


@pytest.mark.parametrize(("name", "program"), list(changed_programs(["examples"], ".py", str)))
def test_a_released_example_runs(name, program, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text(program)
    assert math.isfinite(run_example(tmp_path / f"{name}.py", tmp_path, monkeypatch))
