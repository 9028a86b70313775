"""The manual's Python blocks run, its links lead somewhere, and its reference is complete."""

import re
import runpy
from pathlib import Path

import pytest

import tfrnnpolicy as trp

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "saved_models" / "README.md"]
PAGES += sorted((ROOT / "docs").glob("*.md"))


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch, request):
    if page == ROOT / "README.md":
        request.getfixturevalue("xla")
    monkeypatch.chdir(tmp_path)
    # Learning from logs takes minutes by default.
    monkeypatch.setattr("tfrnnpolicy.offline.dynamics._UPDATES", 8)
    monkeypatch.setattr("tfrnnpolicy.IQL.default_updates", 30)
    (tmp_path / "page.py").write_text(code_of(page))
    assert "trp" in runpy.run_path("page.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    text = "\n".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    listed = set(re.findall(r"(?:^::: tfrnnpolicy|`trp)\.(\w+)(?:$|`)", text, re.MULTILINE))
    # `EnvBatch` is listed with its module, `envs`.
    assert set(trp.__all__) - listed == {"EnvBatch"}
