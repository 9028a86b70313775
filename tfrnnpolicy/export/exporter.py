"""Writing an export: trace, convert, describe, check, publish."""

from __future__ import annotations

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy._internal import checks, files
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.export import description, input_checks, litert, micro, onnx, requests, runtime, saved_model
from tfrnnpolicy.export.compact import has_compact_state
from tfrnnpolicy.export.decisions import check_decisions
from tfrnnpolicy.export.formats import FORMATS
from tfrnnpolicy.export.graph import freeze
from tfrnnpolicy.export.publish import published
from tfrnnpolicy.export.signature import COMPACT, STATE_BYTES, Signature
from tfrnnpolicy.export.step import signature_of, usual_outputs, weights_id
from tfrnnpolicy.export.verify import example, verify
from tfrnnpolicy.network.network import Network
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Items, leaves, walk


@dataclasses.dataclass(frozen=True)
class ExportOptions:
    """`Policy.export` describes each."""

    format: str
    version: int | None = None
    quantize: str | None = None
    episodes: Store | None = None
    batch_size: int | None = None
    probabilities: bool = False


def export_network(net: Network, path: files.PathLike, options: ExportOptions) -> str:
    """Writes `net` to the folder `path`, or `path/<version>`, and returns that folder."""
    format, quantize = options.format, options.quantize
    check_options(format, quantize, has_episodes=options.episodes is not None)
    target = Path(path)
    if options.version is not None:
        target /= str(checks.whole("version", options.version, "exports", 0))
    signatures, interface = _signatures(net, options), net.interface.without_critic()
    facts: dict[str, Any] = {"state_size": net.state_size, "weights_id": weights_id(net)}
    facts |= {"familiar": net.normalizer.familiar_ranges()}
    facts |= {} if options.batch_size is None else {"batch_size": options.batch_size}
    with published(target, versioned=options.version is not None) as draft:
        _warn_of_other_spaces(Path(path), interface)
        file = draft / FORMATS[format].file
        _write(net, signatures, file, options)
        describe = functools.partial(description.write, file, format, interface)
        describe(signatures, facts)
        runner = runtime.load(draft, default_threads=True)  # as most clients will run it
        verify(net, runner, exact=quantize is None)
        if quantize is not None and options.episodes is not None:
            checked = check_decisions(net, runner, options.episodes, quantize)
            describe(signatures, facts | {"quantization": {"weights": quantize, **checked}})
    return str(target)


def _signatures(net: Network, options: ExportOptions) -> list[Signature]:
    names, optional = FORMATS[options.format].signatures, usual_outputs(net)
    if options.batch_size is not None:
        _check_fits_one_row(net, options)
        optional = ()  # A device needs only the action, the state and `valid`.
    elif options.format == "tf_saved_model" and has_compact_state(net):
        names += COMPACT
    if options.probabilities:
        if not any(leaf.discrete for leaf in leaves(net.interface.action)):
            raise ValueError("`probabilities` needs a discrete action. For a continuous one, use `log_prob`.")
        optional += ("probabilities",)
    return [signature_of(net, name, optional, options.batch_size) for name in names]


def _check_fits_one_row(net: Network, options: ExportOptions) -> None:
    if options.batch_size != 1:
        raise ValueError(
            f"`batch_size`: expected 1, or None for batches of any size, got {options.batch_size!r}."
        )
    for node in walk(net.interface.actor_observation):
        if isinstance(node, Items):
            raise ValueError(
                f"`batch_size=1` needs constant shapes, and `{node.name}` is a list. Declare it as a Box of "
                "a fixed size, or leave `batch_size` out."
            )
    if options.quantize is not None:
        raise ValueError(
            f"`quantize={options.quantize!r}` cannot go with `batch_size=1`: TensorFlow Lite Micro does not "
            "compute in float32 with quantised weights. Leave it out, and lower `units` for a smaller file."
        )


def _warn_of_other_spaces(path: Path, interface: Interface) -> None:
    """Clients of the export that is in use would send the wrong inputs, or misread the actions."""
    try:
        folder = runtime.newest_export(path)
        earlier = description.read(folder)["interface"]
    except (OSError, ValueError, KeyError):
        return  # There is none.
    ours = json.loads(json.dumps(interface.to_json()))
    if changed := [name for name in {**earlier, **ours} if earlier.get(name) != ours.get(name)]:
        warn(
            f"This policy differs from the export in {folder} in its {', '.join(changed)}. Update its "
            "clients before they move to the new export."
        )


def _write(net: Network, signatures: list[Signature], file: Path, options: ExportOptions) -> None:
    is_fixed = options.batch_size is not None
    if options.format == "litert":
        graph = freeze(net, signatures, input_checks.unguarded if is_fixed else input_checks.by_reshaping)
        litert.write(graph, signatures, file, options.quantize)
        if is_fixed:
            file.write_bytes(micro.adapted(file.read_bytes(), signatures[0]))
    elif options.format == "onnx":
        graph = freeze(net, signatures, input_checks.unguarded if is_fixed else input_checks.by_comparing)
        onnx.write(graph, signatures, file)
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
