"""The formats of exports, as far as running one needs to know them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tfrnnpolicy.export import readers
from tfrnnpolicy.export.signature import GREEDY, SAMPLE, Call, Signature


class Format(NamedTuple):
    """The name of the model's file, the signatures that it always has, and what opens one of them."""

    file: str
    signatures: tuple[str, ...]
    read: Callable[[bytes, Signature, bool], Call]


SAVED_MODEL = Format("saved_model.pb", (GREEDY, SAMPLE), readers.read_saved_model)
FORMATS = {
    "tf_saved_model": SAVED_MODEL,
    "litert": Format("policy.tflite", (GREEDY,), readers.read_litert),
    "onnx": Format("policy.onnx", (GREEDY,), readers.read_onnx),
}
MODEL_FILES = tuple(format.file for format in FORMATS.values())
