"""Fills a `repeated float` field at the cost of a copy, with no Python float for each value."""

from google.protobuf.message import Message

from ...common.engine.tensor import Tensor

LENGTH_DELIMITED = 2


def merge_floats(message: Message, field_name: str, tensor: Tensor) -> None:
    """Append the tensor's values, row by row. A packed field's wire form is those very bytes."""
    data = tensor.data if tensor.dtype == "float32" else tensor.to_numpy().astype("<f4").tobytes()
    tag = message.DESCRIPTOR.fields_by_name[field_name].number << 3 | LENGTH_DELIMITED
    message.MergeFromString(_varint(tag) + _varint(len(data)) + data)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
