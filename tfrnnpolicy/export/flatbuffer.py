"""Reading and writing a LiteRT file's graph, for the changes that its converter has no option for."""

from __future__ import annotations

from types import ModuleType
from typing import Any

# The generated classes of LiteRT's schema have no annotations.
Model = Any

_ALIGNMENT = 16  # bytes, as the schema asks of buffers; its Python classes forget that


def schema() -> ModuleType:
    from ai_edge_litert import schema_py_generated

    return schema_py_generated


def parse(content: bytes) -> Model:
    return schema().ModelT.InitFromPackedBuf(content, 0)


def op_names(model: Model) -> list[str]:
    """The name of each of `model.operatorCodes`, such as "FULLY_CONNECTED"."""
    names = {number: name for name, number in vars(schema().BuiltinOperator).items() if name.isupper()}
    return [names[max(code.builtinCode, code.deprecatedBuiltinCode)] for code in model.operatorCodes]


def op_code(name: str, version: int = 1) -> Any:
    """An entry for `model.operatorCodes`."""
    code = schema().OperatorCodeT()
    code.builtinCode, code.version = getattr(schema().BuiltinOperator, name), version
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    return code


def serialize(model: Model) -> bytes:
    """The file's content, without the buffers that nothing refers to any more."""
    import flatbuffers

    used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
    used |= {entry.buffer for entry in model.metadata or ()}

    class Aligned(schema().BufferT):  # type: ignore[misc]
        def Pack(self, builder: flatbuffers.Builder) -> int:
            builder.Prep(_ALIGNMENT, 0 if self.data is None else len(self.data))
            return super().Pack(builder)

    buffers, model.buffers = model.buffers, [Aligned() for _ in model.buffers]
    for number in used:
        model.buffers[number].data = buffers[number].data
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
