"""The manual's Python blocks run, its links lead somewhere, and its reference is complete."""

import re

import pytest
from manual import ROOT, code_of, run_page

import tfrnnpolicy as trp

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "saved_models" / "README.md"]
PAGES += sorted((ROOT / "docs").glob("*.md"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch, request):
    if page == ROOT / "README.md":
        request.getfixturevalue("xla")
    assert "trp" in run_page(code_of(page.read_text()), tmp_path, monkeypatch)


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
