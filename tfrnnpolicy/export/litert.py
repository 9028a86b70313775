"""Writing LiteRT (formerly TensorFlow Lite) files, with built-in ops only."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from tfrnnpolicy.export import formats, readers, saved_model
from tfrnnpolicy.export.graph import GraphDef
from tfrnnpolicy.export.signature import Signature


def write(graph: GraphDef, signatures: Sequence[Signature], file: Path) -> None:
    readers.litert_runtime()  # checking the export will need it
    # By way of a SavedModel, the one source whose signature the converter keeps.
    with tempfile.TemporaryDirectory(dir=file.parent) as source:
        saved_model.write(graph, signatures, Path(source, formats.SAVED_MODEL.file))
        converter = tf.lite.TFLiteConverter.from_saved_model(source)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            model = converter.convert()
        except Exception as error:  # the converter's own error type is private
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
            reason = f"it has no built-in op for {', '.join(ops)}" if ops else f"{error!s:.300}"
            raise ValueError(
                f"The format 'litert' cannot hold this policy: {reason}. Replace the layer that is the "
                "cause, or export as 'tf_saved_model'."
            ) from error
    file.write_bytes(model)
