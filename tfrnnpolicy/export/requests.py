"""Requests for TensorFlow Serving that start an episode: an example in JSON, and its warm-up records."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy.export.signature import Signature

_EXAMPLE, _WARM_UP = "request.json", "assets.extra/tf_serving_warmup_requests"


def write(folder: Path, signatures: Sequence[Signature], inputs: Mapping[str, Any]) -> None:
    """Adds the example, for the first signature, and a warm-up record for each. `inputs` suit them all."""
    named = {found.name: _named(found, inputs) for found in signatures}
    first = signatures[0].name
    body = {"signature_name": first, "inputs": {name: array.tolist() for name, array in named[first].items()}}
    (folder / _EXAMPLE).write_text(json.dumps(body, allow_nan=False) + "\n", "utf-8")
    file = folder / _WARM_UP
    file.parent.mkdir()
    try:
        with tf.io.TFRecordWriter(str(file)) as records:
            for name, arrays in named.items():
                records.write(_prediction_log(name, arrays))
    except tf.errors.OpError as error:
        raise OSError(f"Cannot write {file}: {error.message}") from error


def _named(signature: Signature, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    takes = signature.inputs
    return {
        port.name: np.asarray(array, port.dtype) for port, array in zip(takes.ports, takes.flatten(inputs))
    }


def _prediction_log(signature: str, arrays: Mapping[str, np.ndarray]) -> bytes:
    """A serialised `PredictionLog`, by its fields' numbers, which spares every user `tensorflow-serving-api`.

    The server supplies the model's name.
    """
    request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
    for name, array in arrays.items():
        tensor = tf.make_tensor_proto(array).SerializeToString()
        request += _field(2, _field(1, name.encode()) + _field(2, tensor))  # an entry of `inputs`
    return _field(6, _field(1, request))  # predict_log.request


def _field(number: int, content: bytes) -> bytes:
    """A protocol buffer's field that holds a string or a message. Its length goes first, 7 bits a byte."""
    header, size = [number << 3 | 2], len(content)
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + content
