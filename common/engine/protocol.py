"""The methods that an engine adapter implements."""

import asyncio
from collections.abc import AsyncGenerator

from ..errors import Unsupported
from .features import EngineInfo, Feature
from .reports import CacheEvent, Usage
from .requests import GenerateRequest, PoolRequest
from .steps import Step
from .tensor import Tensor
from .vision import EncodeRequest, ImageEmbedding, RemoteWrite


class Engine:
    """One loaded model. It overrides the methods that `info.features` promise.

    Methods raise only `EnginebayError`s, and concurrent calls are batched by the engine.
    """

    info: EngineInfo

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        """Yield steps up to one with a finish reason. Closing the generator aborts the request."""
        raise Unsupported(f"this model does not support {Feature.GENERATE}")

    async def pool(self, request: PoolRequest) -> Tensor:
        raise Unsupported(f"this model does not support {request.output}")

    async def encode_images(self, request: EncodeRequest) -> list[ImageEmbedding]:
        """One embedding for each image. The caller batches, and sends one batch at a time."""
        raise Unsupported(f"this model does not support {Feature.ENCODE_IMAGES}")

    async def write_remote(self, request: RemoteWrite) -> None:
        raise Unsupported(f"this model does not support {Feature.MOONCAKE}")

    def usage(self) -> Usage | None:
        """None if the engine has no KV cache, or does not tell."""
        return None

    def take_cache_events(self) -> list[CacheEvent]:
        """What the prefix cache gained and lost since the last call."""
        return []

    async def wait_dead(self) -> str:
        """Return the cause once the engine can serve no more requests."""
        return await asyncio.get_running_loop().create_future()

    async def close(self) -> None:
        """Stop threads and children. A server need not call it: it kills the process group."""
