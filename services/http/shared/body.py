"""What every JSON body has in common, and what becomes of a field that a route does not read."""

import functools
import logging
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from ....common.config.engine_args import did_you_mean
from ....common.errors import InvalidRequest, Unsupported
from ....common.limits import Limits
from ....common.text.json_input import read_json

log = logging.getLogger(__name__)

T = TypeVar("T")
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

MAX_FIELDS = 256
# These label a request, or tune a vendor's billing, caching or routing. None changes an answer.
HARMLESS = """
    user metadata safety_identifier client_metadata user_profile_id workspace_id request_id
    store service_tier speed priority inference_geo storage_routing access_programs diagnostics
    cache_control cache_prompt keep_alive prompt_cache_key prompt_cache_options
    prompt_cache_retention prediction verbosity stream_options
"""
HARMLESS_FIELDS = frozenset(HARMLESS.split())


class Body(Struct, kw_only=True):
    """A request's JSON object. Null is the same as leaving a field out."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """The protocol's fields that we lack, each with the values that ask for nothing."""
    constraints: ClassVar[frozenset[str]] = frozenset()
    """Names that must not be ignored, so they are refused unless the route reads them."""
    synonyms: ClassVar[dict[str, str]] = {}
    """Other servers' names for the route's fields."""

    model: str = ""

    @classmethod
    def read(cls, data: bytes, limits: Limits) -> Self:
        fields = read_json(data, "the body", limits, dict[str, Any])
        if len(fields) > MAX_FIELDS:
            raise InvalidRequest(f"the body has over {MAX_FIELDS} fields; send only the route's")
        fields = {name: value for name, value in fields.items() if value is not None}
        for other, own in cls.synonyms.items():
            if other in fields and fields.setdefault(own, value := fields.pop(other)) != value:
                raise InvalidRequest(
                    f"{other} is another name for {own}, and they differ; send one"
                )
        for name, value in fields.items():
            if name not in cls.__struct_fields__ and name not in HARMLESS_FIELDS:
                cls._check_unread(name[:100], value)
        return convert(fields, cls, "the body")

    @classmethod
    def _check_unread(cls, name: str, value: Any) -> None:
        if name in cls.unsupported:
            if value not in cls.unsupported[name]:
                raise Unsupported(f"{name} is not supported; leave it out")
        elif hint := did_you_mean(name, cls.__struct_fields__):
            raise InvalidRequest(f"{name!r} is not a field of this route{hint}")
        elif name in cls.constraints and value:
            own = ", ".join(field for field in cls.__struct_fields__ if field in cls.constraints)
            raise Unsupported(f"this route would not enforce {name}; its constraints are {own}")
        else:
            _warn_once(name)


def convert(value: Any, kind: type[T], field: str) -> T:
    """Decoded JSON as the type `kind`. A refusal names `field`."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{field} has the wrong form ({str(error)[:500]})") from None


def split_inputs(value: str | list[Any], field: str) -> list[str | list[int]]:
    """OpenAI's four forms of input: a text, a list of token ids, or a list of either."""
    if isinstance(value, str):
        return [value]
    kinds = set(map(type, value))
    if kinds == {int}:
        return [value]
    if int in kinds or not value:
        raise InvalidRequest(f"{field} must be a text, a list of token ids, or a list of those")
    return value


@functools.lru_cache(maxsize=1024)
def _warn_once(name: str) -> None:
    log.warning("ignoring the unknown field %r, in this request and in later ones", name)


@functools.lru_cache(maxsize=1024)
def leave_out_hosted_tool(kind: str) -> None:
    """Agents offer one by default, and the model can do without. The log says so once."""
    log.warning("leaving out the hosted tool %r, in this request and in later ones", kind)
