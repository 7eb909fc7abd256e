"""The ZeroMQ message that a prefill server expects: a pickled header, then the tensor's bytes.

The header names classes of SGLang and torch. It is written opcode by opcode, because
`pickle.dumps` would import both, and neither need be installed. Nothing here, or anywhere in
this service, reads a pickle.
"""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass

from ...common.config.schema import Options
from ...common.engine.vision import ImageEmbedding
from ...common.errors import EnginebayError

# Later protocols number their memo implicitly, so their pickles cannot be spliced together.
PROTOCOL = 2
IMAGE_MODALITY = 1

Frames = list[bytes]


@dataclass(frozen=True, slots=True)
class Part:
    """One encoder's share of a request's images."""

    req_id: str
    num_parts: int = 1
    part_idx: int = 0


def embedding_frames(part: Part, images: Sequence[ImageEmbedding], options: Options) -> Frames:
    first = images[0]
    fields = {
        "grid_dim": _value([image.grid for image in images]),
        "dtype": _name(f"torch.{first.rows.dtype}"),
        "shape": _value([sum(image.rows.shape[0] for image in images), first.rows.shape[1]]),
    }
    if first.original_size:
        fields["original_image_sizes"] = _value([image.original_size for image in images])
    return [_header(part, fields, options), b"".join(image.rows.data for image in images)]


def error_frames(part: Part, error: EnginebayError, options: Options) -> Frames:
    fields = {"error_msg": _value(str(error)), "error_code": _value(error.http_status)}
    return [_header(part, fields, options)]


def _header(part: Part, given: dict[str, bytes], options: Options) -> bytes:
    optional = ("grid_dim", "dtype", "shape", "embedding", "send_time", "error_msg", "error_code")
    fields = {
        "req_id": _value(part.req_id),
        "num_parts": _value(part.num_parts),
        "part_idx": _value(part.part_idx),
        "modality": _name(options.encoder_modality_class)
        + _value((IMAGE_MODALITY,))
        + pickle.REDUCE,
        **dict.fromkeys(optional, pickle.NONE),
        **given,
    }
    items = b"".join(_value(name) + value for name, value in fields.items())
    instance = _name(options.encoder_header_class) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    state = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    return pickle.PROTO + bytes([PROTOCOL]) + instance + state + pickle.BUILD + pickle.STOP


def _value(value: object) -> bytes:
    """The pickle opcodes that push plain data, without the protocol header and the STOP."""
    return pickle.dumps(value, PROTOCOL)[2:-1]


def _name(path: str) -> bytes:
    module, _, name = path.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
