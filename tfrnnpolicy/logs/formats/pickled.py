"""RLlib's packed columns: base64 of an LZ4 frame of a pickle.

Nothing is unpickled. The opcodes are read as a description of data, and only arrays of numbers and the lists,
tuples and dicts around them are understood. No name in the file is ever imported or called.
"""

from __future__ import annotations

import base64
import dataclasses
import pickletools
import re
from typing import Any

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy.logs.formats.reading import decoding
from tfrnnpolicy.logs.load_options import LoadOptions

PREFIX = "BCJN"  # The start of an LZ4 frame, in base64.

_LITERALS = re.compile(r"BININT[12]?|LONG1|BINFLOAT|(SHORT_)?BIN(UNICODE|BYTES)8?|BYTEARRAY8")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CHUNK_BYTES = 1 << 20
_MAX_DEPTH = 32


@dataclasses.dataclass
class _Call:
    """What a pickle asks for: `name(*arguments)`, then given `state`."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def unpack(text: str, what: str, options: LoadOptions) -> Any:
    """The arrays in a packed value. `what` names it in errors."""
    frame = checks.require("lz4.frame", "logs", "Reading RLlib's packed columns")
    with decoding(what):
        data = base64.b64decode(text, validate=True)
        stated = frame.get_frame_info(data)["content_size"]
    options.reserve(stated)
    decompressor, pickle = frame.LZ4FrameDecompressor(), bytearray()
    while not decompressor.eof:
        with decoding(what):
            chunk, data = decompressor.decompress(data, _CHUNK_BYTES), b""
            if not chunk and decompressor.needs_input and not decompressor.eof:
                raise EOFError("the LZ4 frame ends early")
        # A frame need not state its size.
        options.reserve(0 if stated else len(chunk))
        pickle += chunk
    with decoding(what):
        described = _describe(bytes(pickle))
    try:
        return _build(described, [len(pickle)], 0)
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(
            f"Refused {what}: expected packed arrays of numbers, found {error}. "
            "Have RLlib write it unpacked, with `output_compress_columns=[]`."
        ) from None


def _describe(pickle: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument, _ in pickletools.genops(pickle):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(".".join(str(argument).split() if name == "GLOBAL" else pop(-2)))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(marks.pop() if name == "TUPLE" else -int(name[-1]))))
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "APPEND" | "APPENDS":
                items = pop(marks.pop() if name == "APPENDS" else -1)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop(marks.pop() if name == "SETITEMS" else -2)
                stack[-1].update((str.__str__(key), value) for key, value in zip(items[::2], items[1::2]))
            case "REDUCE":
                function, arguments = pop(-2)
                stack.append(
                    {} if function == "collections.OrderedDict" else _Call(str.__str__(function), arguments)
                )
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _ if name in _CONSTANTS or _LITERALS.fullmatch(name):
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise ValueError(f"the pickle opcode {name} describes no array")
    return stack.pop()


def _build(value: Any, allowance: list[int], depth: int) -> Any:
    """`allowance` holds the bytes left: by referring to itself, a small pickle can describe endless data."""
    result = _array(value) if isinstance(value, _Call) else value
    allowance[0] -= result.nbytes if isinstance(result, np.ndarray) else 1
    if allowance[0] < 0 or depth > _MAX_DEPTH:
        raise ValueError("values that repeat or contain themselves")
    if isinstance(result, dict):
        return {key: _build(part, allowance, depth + 1) for key, part in result.items()}
    if isinstance(result, list | tuple):
        return type(result)(_build(part, allowance, depth + 1) for part in result)
    return result


def _array(call: _Call) -> np.ndarray:
    if call.name.startswith(("numpy.", "ray.")) and call.name.endswith("_frombuffer"):
        buffer, dtype, shape, order = call.arguments
    elif call.name.startswith("numpy.") and call.name.endswith("._reconstruct"):
        _, shape, dtype, fortran, buffer = call.state
        order = "F" if fortran else "C"
    else:
        raise ValueError(f"a call of {call.name:.80}")
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not re.fullmatch(r"[<>|=][biuf][1248]", byte_order + code):
        raise ValueError(f"the dtype {code!r:.20}")
    return np.frombuffer(buffer, byte_order + code).reshape(shape, order=order)
