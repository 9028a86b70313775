"""Writing ONNX files, with standard ops only."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks
from tfrnnpolicy.export.graph import GraphDef, output_node
from tfrnnpolicy.export.signature import Signature

_OPSET = 17


def write(graph: GraphDef, signatures: Sequence[Signature], file: Path) -> None:
    (signature,) = signatures
    tf2onnx, _ = _require("tf2onnx"), _require("onnxruntime")
    inputs = {f"{port.node}:0": port for port in signature.inputs.ports}
    outputs = {f"{output_node(signature, port)}:0": port for port in signature.outputs.ports}
    try:
        with tf.Graph().as_default() as source:
            folded = tf2onnx.tf_loader.tf_optimize(list(inputs), list(outputs), graph)
            tf.graph_util.import_graph_def(folded, name="")
            converted = tf2onnx.tfonnx.process_tf_graph(
                source,
                input_names=list(inputs),
                output_names=list(outputs),
                opset=_OPSET,
                custom_op_handlers={
                    "SelectV2": (_select, ["Where"]),
                    "Erfc": (_erfc, ["Sub"]),
                    "UnsortedSegmentSum": (_segment_sum, ["ScatterElements"]),
                },
                tensors_to_rename={tensor: port.name for tensor, port in (inputs | outputs).items()},
            )
        # To catch errors it would copy the graph before every pass, which takes most of an export's time.
        model = tf2onnx.optimizer.optimize_graph(converted, catch_errors=False).make_model("One greedy step")
    except Exception as error:  # the converter raises whatever its handlers run into
        raise _refusal(f"{error!s:.300}") from error
    known = _require("onnx").defs.has
    unknown = sorted({node.op_type for node in model.graph.node if not known(node.op_type)})
    if unknown:
        raise _refusal(f"it has no standard op for {', '.join(unknown)}")
    has_any_size = signature.inputs.ports[0].shape[0] is None
    for value in (*model.graph.input, *model.graph.output) if has_any_size else ():
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    file.write_bytes(model.SerializeToString())


def _select(graph: Any, node: Any, name: str, arguments: Any) -> Any:
    """Keeps `tf.where` a selection. The converter would multiply and add, and so let NaN padding through."""
    types = _require("onnx").TensorProto
    if graph.get_dtype(node.output[0]) != types.BOOL:
        node.type = "Where"
        return node
    # ONNX Runtime has no Where for booleans.
    condition, chosen, otherwise = node.input
    negated = graph.make_node("Not", [condition]).output[0]
    sides = [graph.make_node("And", pair).output[0] for pair in ([condition, chosen], [negated, otherwise])]
    node.type = "Or"
    graph.replace_inputs(node, sides)
    return node


def _erfc(graph: Any, node: Any, name: str, arguments: Any) -> Any:
    """Writes erfc, which Keras' exact GELU uses and ONNX lacks, as 1 - erf."""
    one = graph.make_const(f"{name}/one", np.ones((), "float32"))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], graph.make_node("Erf", [node.input[0]]).output[0]])
    return node


def _segment_sum(graph: Any, node: Any, name: str, arguments: Any) -> Any:
    """One scatter that adds. The converter would pad every segment to the longest.

    It is no ScatterND, whose additions race with each other on ONNX Runtime's threads.
    """

    def made(op: str, *inputs: str, **attributes: Any) -> str:
        return graph.make_node(op, list(inputs), attr=attributes).output[0]

    onnx = _require("onnx")
    values, segments, count = node.input
    minus_one = graph.make_const(f"{name}/minus_one", np.array([-1], "int64")).output[0]
    rows = made("Reshape", made("Cast", count, to=onnx.TensorProto.INT64), minus_one)
    shape = made("Concat", rows, made("Shape", values, start=1), axis=0)
    rank = len(graph.get_shape(values))
    column = graph.make_const(f"{name}/column", np.array([-1, *[1] * (rank - 1)], "int64")).output[0]
    indices = made("Reshape", made("Cast", segments, to=onnx.TensorProto.INT64), column)
    indices = made("Expand", indices, made("Shape", values))
    node.type = "ScatterElements"
    node.set_attr("reduction", "add")
    graph.replace_inputs(node, [made("ConstantOfShape", shape), indices, values])
    return node


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"The format 'onnx' cannot hold this policy: {reason}. Replace the layer that is the cause, "
        "or export as 'tf_saved_model'."
    )


def _require(module: str) -> ModuleType:
    return checks.require(module, "onnx", "The format 'onnx'")
