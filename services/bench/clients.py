"""Streams a job from a server. The client shares the machine, so it decodes only what it needs."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import grpc
import msgspec

from ..grpc.rpc import Stub
from ..localai import backend_pb2 as pb
from ..localai.client import CHANNEL_OPTIONS, SERVICE
from .load import Client, RequestFailed, Trace
from .workload import TOOLS, Job

TOOLS_JSON = msgspec.json.encode(TOOLS).decode()
CONNECT_SECONDS = 10


@contextlib.asynccontextmanager
async def connect(
    target: str, *, model: str = "", token: str = "", load: bool = False
) -> AsyncIterator[Client]:
    """`target` is a URL, or HOST:PORT for gRPC. With `load`, a gRPC server is sent LoadModel."""
    headers = {"authorization": f"Bearer {token}"} if token else {}
    scheme, _, address = target.rpartition("://")
    if scheme in ("http", "https"):
        async with aiohttp.ClientSession(
            headers=headers,
            # llama-server closes a connection after each stream, without saying that it will.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        ) as session:
            url = target.rstrip("/").removesuffix("/v1") + "/v1"
            yield HttpClient(session, url, model or await _first_model(session, url))
        return
    async with (
        grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(), CHANNEL_OPTIONS)
        if scheme == "grpcs"
        else grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
    ) as channel:
        client = GrpcClient(channel, list(headers.items()))
        if load:
            await client.load(model)
        yield client


class GrpcClient:
    def __init__(self, channel: grpc.aio.Channel, metadata: list[tuple[str, str]]) -> None:
        self._stub = Stub(channel, SERVICE)
        self._metadata = metadata

    async def load(self, model: str) -> None:
        try:
            options = pb.ModelOptions(Model=model)
            result = await self._stub.LoadModel(options, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise RequestFailed(f"{error.code().name}: {error.details()}") from None
        if not result.success:
            raise RequestFailed(result.message)

    async def run(self, job: Job, trace: Trace) -> None:
        try:
            async for reply in self._stub.PredictStream(to_options(job), metadata=self._metadata):
                if reply.message or reply.chat_deltas or not trace.arrivals:
                    trace.note_arrival()
                trace.num_tokens = reply.tokens or trace.num_tokens
                trace.num_prompt_tokens = reply.prompt_tokens or trace.num_prompt_tokens
        except grpc.aio.AioRpcError as error:
            raise RequestFailed(f"{error.code().name}: {error.details()}") from None


def to_options(job: Job) -> pb.PredictOptions:
    options = pb.PredictOptions(Tokens=job.max_tokens, Temperature=job.temperature, TopP=1, Seed=-1)
    options.Penalty = job.repetition_penalty
    if job.has_tools:
        options.Messages.add(role="user", content=job.text)
        options.UseTokenizerTemplate, options.Tools = True, TOOLS_JSON
    else:
        options.Prompt, options.IgnoreEOS = job.text, True
    return options


class Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class StreamedChoice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        if (delta := self.delta) is None:
            return bool(self.text)
        return bool(delta.content or delta.tool_calls or delta.reasoning_content or delta.reasoning)


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class StreamedEvent(msgspec.Struct, gc=False):
    choices: list[StreamedChoice] = []
    usage: Usage | None = None
    error: Any = None


class HttpClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session = session
        self._url = url
        self._model = model
        self._decode = msgspec.json.Decoder(StreamedEvent).decode

    async def run(self, job: Job, trace: Trace) -> None:
        path, body = to_body(job)
        body |= {"model": self._model}
        try:
            async with self._session.post(self._url + path, json=body) as response:
                if response.status != 200:
                    raise RequestFailed(f"{response.status}: {(await response.text())[:500]}")
                await self._read_events(response.content, trace)
        except (aiohttp.ClientError, msgspec.DecodeError) as error:
            raise RequestFailed(f"{type(error).__name__}: {error}") from None

    async def _read_events(self, lines: aiohttp.StreamReader, trace: Trace) -> None:
        has_finished = False
        async for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = self._decode(line[5:])
            if chunk.error:
                raise RequestFailed(str(chunk.error)[:500])
            for choice in chunk.choices:
                has_finished = has_finished or bool(choice.finish_reason)
                if choice.has_output or (has_finished and not trace.arrivals):
                    trace.note_arrival()
            if chunk.usage:
                trace.num_tokens = chunk.usage.completion_tokens
                trace.num_prompt_tokens = chunk.usage.prompt_tokens
        if not has_finished:
            raise RequestFailed("the stream ended without a finish reason")


def to_body(job: Job) -> tuple[str, dict[str, Any]]:
    """The route and what to post to it."""
    body = {
        "max_tokens": job.max_tokens,
        "temperature": job.temperature,
        "top_p": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if job.has_tools:
        messages = [{"role": "user", "content": job.text}]
        return "/chat/completions", body | {"messages": messages, "tools": TOOLS}
    return "/completions", body | {"prompt": job.text, "ignore_eos": True}


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(f"{url}/models", raise_for_status=True) as response:
            return (await response.json())["data"][0]["id"]
    except (aiohttp.ClientError, ValueError, LookupError) as error:
        raise RequestFailed(f"no model is listed, so give --model, or load one ({error})") from None
