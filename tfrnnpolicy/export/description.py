"""`policy.json`, which says what an export holds, takes and gives."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfrnnpolicy._internal import files
from tfrnnpolicy.export.signature import Signature
from tfrnnpolicy.spaces.interface import Interface

FILE = "policy.json"
_KIND, _FORMAT_VERSION = "tfrnnpolicy export", 1


def write(
    model: Path, format: str, interface: Interface, signatures: Sequence[Signature], facts: dict[str, Any]
) -> None:
    """Describes the folder that `model` is in, with `facts` added, once everything else is written."""
    description = {
        "kind": _KIND,
        "format_version": _FORMAT_VERSION,
        "format": format,
        "files": sorted({FILE, *entries(model.parent)}),
        "model_sha256": hashlib.sha256(model.read_bytes()).hexdigest(),
        **facts,
        "signatures": {
            name: {"inputs": inputs.to_json(), "outputs": outputs.to_json()}
            for name, inputs, outputs in signatures
        },
        "interface": interface.to_json(),
    }
    (model.parent / FILE).write_text(json.dumps(description, indent=1, allow_nan=False) + "\n", "utf-8")


def entries(folder: Path) -> set[str]:
    """The relative path of every file and folder below `folder`."""
    return {entry.relative_to(folder).as_posix() for entry in folder.rglob("*")}


def read(folder: Path) -> dict[str, Any]:
    try:
        description = json.loads((folder / FILE).read_bytes())
    except FileNotFoundError:
        raise ValueError(
            f"{folder} is not a tfrnnpolicy export: it has no {FILE}. "
            "Pass the path that `policy.export` returned."
        ) from None
    except ValueError as error:
        raise damaged(folder, f"{FILE} is not JSON ({error})") from None
    if not isinstance(description, dict) or description.get("kind") != _KIND:
        raise ValueError(
            f"{folder} is not a tfrnnpolicy export: its {FILE} describes something else. "
            "Pass the path that `policy.export` returned."
        )
    files.check_format_version(f"The export {folder}", description.get("format_version"), _FORMAT_VERSION)
    return description


def read_model(model: Path, description: dict[str, Any]) -> bytes:
    """The bytes that were exported. A runtime might crash on any others, or run them and act wrongly."""
    if not model.is_file():
        raise damaged(model.parent, f"{model.name} is missing")
    content = model.read_bytes()
    if hashlib.sha256(content).hexdigest() != description.get("model_sha256"):
        raise damaged(model.parent, f"{model.name} does not match the checksum in {FILE}")
    return content


def damaged(folder: Path, problem: str) -> ValueError:
    return ValueError(f"The export {folder} is damaged: {problem}. Copy or export it again.")
