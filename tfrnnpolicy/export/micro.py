"""Fits a LiteRT file of constant shapes to TensorFlow Lite Micro, which has fewer ops and types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrnnpolicy.export import flatbuffer
from tfrnnpolicy.export.flatbuffer import Model
from tfrnnpolicy.export.signature import Signature

# An operator of LiteRT's schema. Tensors are known by their numbers.
Op = Any

_SUPPORTED = """
    ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CAST CEIL
    CONCATENATION CONV_2D COS CUMSUM DEPTHWISE_CONV_2D DEPTH_TO_SPACE DIV ELU EQUAL EXP EXPAND_DIMS FILL FLOOR
    FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION
    LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D
    MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 PRELU REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6
    RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SIN SLICE SOFTMAX
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB
    SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK ZEROS_LIKE
""".split()  # noqa: SIM905
# These only copy their first input if their one output is as large.
_MAY_ONLY_RESHAPE = ("RESHAPE", "STRIDED_SLICE", "SPLIT_V", "SQUEEZE", "EXPAND_DIMS")
_CLIPS = {"RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def adapted(content: bytes, signature: Signature) -> bytes:
    """The file with the same results in ops that the runtime has, and without needless copies and names."""
    for port in signature.inputs.ports:
        if np.dtype(port.dtype) == np.uint8:
            raise ValueError(
                "With `batch_size=1`, the format 'litert' is for TensorFlow Lite Micro, which cannot read "
                f"the uint8 `{port.name}`. Give that Box the dtype float32, or leave `batch_size` out."
            )
    model = flatbuffer.parse(content)
    graph = _Graph(model)
    for name, op in graph.take_ops():
        graph.add_supported(name, op)
    graph.order_ports(signature)
    graph.drop_unused()
    lacking = sorted({name for name, _ in graph.ops} - {*_SUPPORTED})
    lacking += sorted({f"{name} on int64" for name, op in graph.ops if graph.reads_int64(name, op)})
    if lacking or len(model.subgraphs) > 1:
        raise ValueError(
            f"With `batch_size=1`, the format 'litert' is for TensorFlow Lite Micro, which has no op for "
            f"{', '.join(lacking) or 'loops'}. Replace the layer, core or activation that is the cause, or "
            "leave `batch_size` out."
        )
    graph.store_ops()
    return flatbuffer.serialize(model)


class _Graph:
    """A model's first graph, while its operators are rewritten.

    Attributes:
        ops: The new operators so far, with their names.
    """

    def __init__(self, model: Model):
        self.model, self.graph, self.schema = model, model.subgraphs[0], flatbuffer.schema()
        self.types = self.schema.TensorType
        self.ops: list[tuple[str, Op]] = []
        self._versions: dict[str, int] = {}
        self._reshaped_from: dict[int, int] = {}
        self._equal_to: dict[int, int] = {}

    def take_ops(self) -> list[tuple[str, Op]]:
        names = flatbuffer.op_names(self.model)
        self._versions = {name: code.version for name, code in zip(names, self.model.operatorCodes)}
        return [(names[op.opcodeIndex], op) for op in self.graph.operators]

    def add_supported(self, name: str, op: Op) -> None:
        """Adds an operator, or others that do the same."""
        op.inputs = inputs = [self._equal_to.get(int(number), int(number)) for number in op.inputs]
        output = int(op.outputs[0])
        is_copy = len(op.outputs) == 1 and math.prod(self._shape(inputs[0])) == math.prod(self._shape(output))
        if name in _MAY_ONLY_RESHAPE and is_copy:
            self._reshape(inputs[0], output)
        elif name in ("SELECT", "SELECT_V2"):
            self._select(inputs, output)
        elif name == "GATHER":
            self._gather(op, output)
        elif name == "ONE_HOT":
            self._one_hot(inputs, output)
        elif name in _CLIPS:
            low, high = (self._constant(np.array(end, np.float32)) for end in _CLIPS[name])
            self._add("MINIMUM", [self._add("MAXIMUM", [inputs[0], low], self._like(output)), high], output)
        else:
            self.ops.append((name, op))

    def reads_int64(self, name: str, op: Op) -> bool:
        """Whether it is one of the ops that the runtime lacks for that type alone."""
        kinds = [self.graph.tensors[number].type for number in op.inputs if number >= 0]
        return name in ("GATHER", "GATHER_ND", "CAST") and self.types.INT64 in kinds

    def order_ports(self, signature: Signature) -> None:
        """The runtime knows inputs and outputs only by number, so they get the order of `policy.json`."""
        (stored,) = self.model.signatureDefs
        for side, ports in (("inputs", signature.inputs.ports), ("outputs", signature.outputs.ports)):
            tensors = {entry.name.decode(): entry.tensorIndex for entry in getattr(stored, side)}
            setattr(self.graph, side, [tensors[port.name] for port in ports])

    def drop_unused(self) -> None:
        needed, kept = {*map(int, self.graph.outputs)}, []
        for name, op in reversed(self.ops):
            if needed & {*map(int, op.outputs)}:
                needed |= {*op.inputs, *map(int, op.outputs)}
                kept.append((name, op))
        self.ops = kept[::-1]
        ports = {*map(int, self.graph.inputs), *map(int, self.graph.outputs)}
        numbers = {old: new for new, old in enumerate(sorted((needed | ports) - {-1}))} | {-1: -1}
        for number in numbers.keys() - ports - {-1}:
            self.graph.tensors[number].name = b""
        self.graph.tensors = [self.graph.tensors[old] for old in numbers if old >= 0]
        for holder in (self.graph, *(op for _, op in self.ops)):
            holder.inputs, holder.outputs = (
                [numbers[int(x)] for x in side] for side in (holder.inputs, holder.outputs)
            )
        for signature in self.model.signatureDefs:
            for port in (*signature.inputs, *signature.outputs):
                port.tensorIndex = numbers[port.tensorIndex]

    def store_ops(self) -> None:
        names = sorted({name for name, _ in self.ops})
        self.model.operatorCodes = [flatbuffer.op_code(name, self._versions.get(name, 1)) for name in names]
        for name, op in self.ops:
            op.opcodeIndex = names.index(name)
        self.graph.operators = [op for _, op in self.ops]

    def _reshape(self, source: int, output: int) -> None:
        source = self._reshaped_from[output] = self._reshaped_from.get(source, source)
        if self._shape(source) == self._shape(output) and output not in self.graph.outputs:
            self._equal_to[output] = source
        else:
            self._add("RESHAPE", [source, self._constant(np.array(self._shape(output), np.int32))], output)

    def _select(self, inputs: list[int], output: int) -> None:
        """The runtime selects only among floats."""
        condition, chosen, otherwise = inputs
        kind = self.graph.tensors[output].type
        if kind == self.types.FLOAT32:
            self._add("SELECT_V2", inputs, output)
        elif kind == self.types.BOOL:
            negated = self._add("LOGICAL_NOT", [condition], self._like(condition))
            sides = [
                self._add(
                    "LOGICAL_AND", pair, self._tensor(np.broadcast_shapes(*map(self._shape, pair)), kind)
                )
                for pair in ([condition, chosen], [negated, otherwise])
            ]
            self._add("LOGICAL_OR", sides, output)
        else:
            floats = [self._add("CAST", [x], self._like(x, self.types.FLOAT32)) for x in (chosen, otherwise)]
            selected = self._add("SELECT_V2", [condition, *floats], self._like(output, self.types.FLOAT32))
            self._add("CAST", [selected], output)

    def _gather(self, op: Op, output: int) -> None:
        """The runtime gathers only floats."""
        if self.graph.tensors[output].type == self.types.FLOAT32:
            self.ops.append(("GATHER", op))
            return
        op.inputs[0] = self._add("CAST", op.inputs[:1], self._like(op.inputs[0], self.types.FLOAT32))
        op.outputs = [self._like(output, self.types.FLOAT32)]
        self.ops.append(("GATHER", op))
        self._add("CAST", op.outputs, output)

    def _one_hot(self, inputs: list[int], output: int) -> None:
        indices, _, on, off = inputs
        *leading, depth = self._shape(output)
        column = self._tensor([*leading, 1], self.types.INT32)
        self._reshape(indices, column)
        numbers = self._constant(np.arange(depth, dtype=np.int32))
        is_on = self._add(
            "EQUAL", [self._equal_to.get(column, column), numbers], self._like(output, self.types.BOOL)
        )
        self._select([is_on, on, off], output)

    def _add(self, name: str, inputs: list[int], output: int) -> int:
        op = self.schema.OperatorT()
        op.inputs, op.outputs = inputs, [output]
        self.ops.append((name, op))
        return output

    def _shape(self, number: int) -> tuple[int, ...]:
        shape = self.graph.tensors[number].shape
        return () if shape is None else tuple(map(int, shape))

    def _like(self, number: int, kind: int | None = None) -> int:
        return self._tensor(self._shape(number), self.graph.tensors[number].type if kind is None else kind)

    def _tensor(self, shape: Sequence[int], kind: int) -> int:
        tensor = self.schema.TensorT()
        tensor.shape, tensor.type, tensor.hasRank = list(shape), kind, True
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def _constant(self, values: np.ndarray) -> int:
        number = self._tensor(values.shape, getattr(self.types, values.dtype.name.upper()))
        buffer = self.schema.BufferT()
        buffer.data = values.reshape(-1).view(np.uint8)
        self.graph.tensors[number].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return number
