"""Writing an export: trace, convert, describe, check, publish."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from tfrnnpolicy._internal import checks, files
from tfrnnpolicy.export import description, runtime
from tfrnnpolicy.export.graph import freeze
from tfrnnpolicy.export.publish import published
from tfrnnpolicy.export.signature import Signature
from tfrnnpolicy.export.step import signature_of
from tfrnnpolicy.export.verify import example, verify
from tfrnnpolicy.network.network import Network


def export_network(net: Network, path: files.PathLike, format: str, version: int | None) -> str:
    """Writes `net` to the folder `path`, or `path/<version>`, and returns that folder."""
    module = runtime.FORMATS[checks.one_of("format", format, runtime.FORMATS)]
    target = Path(path)
    if version is not None:
        target /= str(checks.whole("version", version, "exports", 0))
    signatures = [signature_of(net, name) for name in module.SIGNATURES]
    with published(target, versioned=version is not None) as draft:
        with _quiet():
            module.write(freeze(net, signatures), signatures, draft)
        if format == "tf_saved_model":
            (draft / "request.json").write_text(_request(net, signatures[0]), "utf-8")
        interface = net.interface.without_critic()
        description.write(draft / module.FILE, format, interface, net.state_size, signatures)
        verify(net, runtime.load(draft))
    return str(target)


def _request(net: Network, signature: Signature) -> str:
    """The body of a call to TensorFlow Serving's `:predict` that starts an episode."""
    arrays = signature.inputs.flatten(example(net))
    inputs = {port.name: array.tolist() for port, array in zip(signature.inputs.ports, arrays)}
    return json.dumps({"signature_name": signature.name, "inputs": inputs}, allow_nan=False) + "\n"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drops the converters' progress notes, most of which C++ writes straight to the process's stderr."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if sys.__stderr__ is not None:
            sys.__stderr__.flush()
            saved = os.dup(2)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, 2)
            os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), 2)
        yield
