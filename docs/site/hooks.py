"""MkDocs hooks that bring the README, and the files outside `docs/` that pages link to, into the site.

Pages are written with links that work in the repository. Here those are pointed at the site's copies.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
# Code is matched first, so that what looks like a link inside it is left alone.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?!https?:|#)(?P<target>[^)#]+)", re.DOTALL)
PICTURES = (".png", ".gif", ".svg")
# What browser.md loads, by its address in the site.
PLAYED = {
    "play/cartpole.js": "examples/browser/cartpole.js",
    "play/cartpole_onnx/policy.onnx": "saved_models/cartpole_onnx/policy.onnx",
    "play/cartpole_onnx/policy.json": "saved_models/cartpole_onnx/policy.json",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for address, source in PLAYED.items():
        files.append(File.generated(config, address, abs_src_path=str(ROOT / source)))
    waiting = ["README.md", *(f"docs/{page.src_uri}" for page in files.documentation_pages())]
    seen = set(waiting)
    while waiting:
        source = waiting.pop()
        address = site_address(source)
        if source.endswith(PICTURES):
            files.append(File.generated(config, address, abs_src_path=str(ROOT / source)))
            continue
        text, linked = relinked(as_markdown(ROOT / source), source)
        if source.startswith("docs/"):
            files.src_uris[address].content_string = text
        else:
            files.append(File.generated(config, address, content=text))
        # A link to a missing file is left for MkDocs to report.
        new = {path for path in linked - seen if not path.startswith("docs/") and (ROOT / path).exists()}
        waiting += sorted(new)
        seen |= new
    return files


def site_address(source: str) -> str:
    """Where the site keeps a path of the repository."""
    if source == "README.md":
        return "index.md"
    if source.startswith("docs/"):
        return source.removeprefix("docs/")
    return f"repository/{source}" if source.endswith((".md", *PICTURES)) else f"repository/{source}.md"


def as_markdown(path: Path) -> str:
    """A page as it is, a folder as a list of links, and any other file as a code block."""
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if not child.name.startswith((".", "_")))
        return f"# {path.name}/\n\n" + "".join(f"- [{name}]({path.name}/{name})\n" for name in names)
    text = path.read_text("utf-8")
    return text if path.suffix == ".md" else f"# {path.name}\n\n````{path.suffix[1:]}\n{text}````\n"


def relinked(text: str, source: str) -> tuple[str, set[str]]:
    """The text with its links pointed into the site, and the paths of the repository that they led to."""
    linked = set()

    def relink(match: re.Match[str]) -> str:
        if match["target"] is None:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), match["target"]))
        linked.add(target)
        return "](" + posixpath.relpath(site_address(target), posixpath.dirname(site_address(source)) or ".")

    return CODE_OR_LINK.sub(relink, text), linked
