"""Writing an export: trace, convert, describe, check, publish."""

from __future__ import annotations

import json
from pathlib import Path

from tfrnnpolicy._internal import checks, files
from tfrnnpolicy.export import description, litert, onnx, runtime, saved_model
from tfrnnpolicy.export.formats import FORMATS
from tfrnnpolicy.export.graph import freeze
from tfrnnpolicy.export.publish import published
from tfrnnpolicy.export.signature import Signature
from tfrnnpolicy.export.step import signature_of, weights_id
from tfrnnpolicy.export.verify import example, verify
from tfrnnpolicy.network.network import Network

_WRITERS = {"tf_saved_model": saved_model.write, "litert": litert.write, "onnx": onnx.write}


def export_network(net: Network, path: files.PathLike, format: str, version: int | None) -> str:
    """Writes `net` to the folder `path`, or `path/<version>`, and returns that folder."""
    file, names, _ = FORMATS[checks.one_of("format", format, FORMATS)]
    target = Path(path)
    if version is not None:
        target /= str(checks.whole("version", version, "exports", 0))
    signatures = [signature_of(net, name) for name in names]
    with published(target, versioned=version is not None) as draft:
        _WRITERS[format](freeze(net, signatures), signatures, draft / file)
        if format == "tf_saved_model":
            (draft / "request.json").write_text(_request(net, signatures[0]), "utf-8")
        facts = {"state_size": net.state_size, "weights_id": weights_id(net)}
        interface = net.interface.without_critic()
        description.write(draft / file, format, interface, signatures, facts)
        verify(net, runtime.load(draft))
    return str(target)


def _request(net: Network, signature: Signature) -> str:
    """The body of a call to TensorFlow Serving's `:predict` that starts an episode."""
    arrays = signature.inputs.flatten(example(net))
    inputs = {port.name: array.tolist() for port, array in zip(signature.inputs.ports, arrays)}
    return json.dumps({"signature_name": signature.name, "inputs": inputs}, allow_nan=False) + "\n"
