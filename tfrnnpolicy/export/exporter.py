"""Writing an export: trace, convert, describe, check, publish."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy._internal import checks, files
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.export import description, input_checks, litert, onnx, requests, runtime, saved_model
from tfrnnpolicy.export.compact import has_compact_state
from tfrnnpolicy.export.decisions import check_decisions
from tfrnnpolicy.export.formats import FORMATS
from tfrnnpolicy.export.graph import freeze
from tfrnnpolicy.export.publish import published
from tfrnnpolicy.export.signature import COMPACT, STATE_BYTES, Signature
from tfrnnpolicy.export.step import signature_of, weights_id
from tfrnnpolicy.export.verify import example, verify
from tfrnnpolicy.network.network import Network


def export_network(
    net: Network,
    path: files.PathLike,
    format: str,
    version: int | None,
    quantize: str | None = None,
    episodes: Store | None = None,
) -> str:
    """Writes `net` to the folder `path`, or `path/<version>`, and returns that folder."""
    check_options(format, quantize, has_episodes=episodes is not None)
    target = Path(path)
    if version is not None:
        target /= str(checks.whole("version", version, "exports", 0))
    file, names, _ = FORMATS[format]
    if format == "tf_saved_model" and has_compact_state(net):
        names += COMPACT
    signatures = [signature_of(net, name) for name in names]
    facts: dict[str, Any] = {"state_size": net.state_size, "weights_id": weights_id(net)}
    with published(target, versioned=version is not None) as draft:
        _write(net, format, signatures, draft / file, quantize)
        describe = functools.partial(description.write, draft / file, format, net.interface.without_critic())
        describe(signatures, facts)
        runner = runtime.load(draft, default_threads=True)  # as most clients will run it
        verify(net, runner, exact=quantize is None)
        if quantize is not None and episodes is not None:
            checked = check_decisions(net, runner, episodes, quantize)
            describe(signatures, facts | {"quantization": {"weights": quantize, **checked}})
    return str(target)


def _write(net: Network, format: str, signatures: list[Signature], file: Path, quantize: str | None) -> None:
    if format == "litert":
        litert.write(freeze(net, signatures, input_checks.by_reshaping), signatures, file, quantize)
    elif format == "onnx":
        onnx.write(freeze(net, signatures, input_checks.by_comparing), signatures, file)
    else:
        saved_model.write(freeze(net, signatures, input_checks.by_comparing), signatures, file)
        first_step = example(net) | {"seed": np.zeros((1, 2)), STATE_BYTES: [b""]}
        requests.write(file.parent, signatures, first_step)


def check_options(format: str, quantize: str | None, *, has_episodes: bool) -> None:
    checks.one_of("format", format, FORMATS)
    if quantize is None:
        if has_episodes:
            raise ValueError(
                "`episodes` are for checking a quantised export. Pass `quantize`, or leave them out."
            )
        return
    checks.one_of("quantize", quantize, litert.QUANTIZATIONS)
    if format != "litert":
        raise ValueError(
            f"`quantize` needs the format 'litert', got {format!r}. Change it, or leave that out."
        )
    if not has_episodes:
        raise ValueError(
            "`quantize` needs `episodes`, on which the export's decisions are compared with the policy's. "
            "Pass `episodes=trp.record(policy, env)`, or a log from `Episodes.load`."
        )
