"""SavedModels, as TensorFlow Serving and TensorFlow's C API load them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfrnnpolicy._internal import framework, shapes
from tfrnnpolicy.export.graph import GraphDef, output_node
from tfrnnpolicy.export.signature import Call, Port, Signature


def write(graph: GraphDef, signatures: Sequence[Signature], file: Path) -> None:
    """Writes the message itself: `tf.saved_model.save` would respell the names of nested inputs."""
    model = framework.saved_model_message()(saved_model_schema_version=1)
    meta = model.meta_graphs.add(graph_def=graph)
    meta.meta_info_def.tags.append(tf.saved_model.SERVING)
    meta.meta_info_def.tensorflow_version = tf.__version__
    for signature in signatures:
        definition = meta.signature_def[signature.name]
        definition.method_name = tf.saved_model.PREDICT_METHOD_NAME
        for port in signature.inputs.ports:
            definition.inputs[port.name].CopyFrom(_tensor_info(port, port.node))
        for port in signature.outputs.ports:
            definition.outputs[port.name].CopyFrom(_tensor_info(port, output_node(signature, port)))
    file.write_bytes(model.SerializeToString(deterministic=True))
    (file.parent / "variables").mkdir()  # empty, as the weights are constants, but some tools look for it


def read(model: bytes, signature: Signature, default_threads: bool) -> Call:
    """Runs the graph in a session, as TensorFlow Serving does: on its threads, or on the calling one."""
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(
            framework.saved_model_message().FromString(model).meta_graphs[0].graph_def, name=""
        )
    config = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=0 if default_threads else -1, device_count={"GPU": 0}
    )
    feeds = [f"{port.node}:0" for port in signature.inputs.ports]
    fetches = [f"{output_node(signature, port)}:0" for port in signature.outputs.ports]
    call = framework.session_call(tf.compat.v1.Session(graph=graph, config=config), feeds, fetches)
    return shapes.rounding(lambda arrays: call(*arrays))


def _tensor_info(port: Port, node: str) -> Any:
    return tf.compat.v1.TensorInfo(
        name=f"{node}:0",
        dtype=tf.as_dtype(port.dtype).as_datatype_enum,
        tensor_shape=tf.TensorShape(port.shape).as_proto(),
    )
