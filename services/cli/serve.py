"""`enginebay serve`."""

import enum
import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop
from msgspec.structs import replace

from ...common import logs
from ...common.config.options import read_engine_args
from ...common.config.schema import ModelSpec
from ...common.config.untrusted import TRUST_VARIABLE
from ...common.errors import LoadError
from ...common.grpc_auth import TOKEN_VARIABLE
from ...common.limits import MIB
from ..hosting.config import Address, ServerConfig, Tls
from ..hosting.no_torch import hide_torch
from ..server import process
from .arguments import (
    ConfigArgument,
    EngineArgsArgument,
    ModelArgument,
    ModelPositional,
    OptionsArgument,
    current_engine,
    fail,
    only_model,
)

DEFAULT_ADDRESS = "localhost:50051"
DEFAULT_HTTP = Address("127.0.0.1", 8000)
LogLevel = enum.StrEnum("LogLevel", ["debug", "info", "warning", "error"])
LogFormat = enum.StrEnum("LogFormat", ["text", "json"])


def _address(help: str) -> Any:
    return typer.Option(metavar="HOST:PORT", help=help)


def _pem(variable: str, help: str) -> Any:
    return typer.Option(envvar=variable, exists=True, dir_okay=False, help=help)


def serve(
    named_model: ModelPositional = None,
    host: Annotated[
        str | None, typer.Option(help=f"Where HTTP listens [default: {DEFAULT_HTTP.host}].")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help=f"Its port [default: {DEFAULT_HTTP.port}].")
    ] = None,
    api_key: Annotated[
        str, typer.Option(envvar=TOKEN_VARIABLE, help="The token that every client must send.")
    ] = "",
    max_model_len: Annotated[
        int | None, typer.Option(min=1, help="The context, in tokens [default: the model's].")
    ] = None,
    trust_remote_callers: Annotated[
        bool,
        typer.Option(
            "--trust-remote-callers",
            envvar=TRUST_VARIABLE,
            help="Let a LoadModel from another machine run code and read files, with no token.",
        ),
    ] = False,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(
            envvar="ENGINEBAY_CORS_ORIGINS",
            metavar="ORIGIN",
            help="A web origin whose pages may call HTTP, or * for all; repeatable.",
        ),
    ] = None,
    allowed_host: Annotated[
        list[str] | None,
        typer.Option(
            envvar="ENGINEBAY_ALLOWED_HOSTS",
            metavar="NAME",
            help="A proxy's or container's name for this server, or * for all; repeatable.",
        ),
    ] = None,
    public_metrics: Annotated[
        bool,
        typer.Option(
            "--public-metrics",
            envvar="ENGINEBAY_PUBLIC_METRICS",
            help="Let a scraper read /metrics with no token.",
        ),
    ] = False,
    addr: Annotated[
        str | None, _address(f"Where gRPC listens [default: {DEFAULT_ADDRESS}].")
    ] = None,
    model: ModelArgument = None,
    config: ConfigArgument = None,
    option: OptionsArgument = None,
    engine_args: EngineArgsArgument = "",
    name: Annotated[str, typer.Option(help="What HTTP and router clients call the model.")] = "",
    alias: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Another name for HTTP, or '*' for any; repeatable."),
    ] = None,
    http: Annotated[
        str | None, _address("--host and --port in one; it works without a model too.")
    ] = None,
    router: Annotated[bool, typer.Option("--router", help="Be a worker for smg.")] = False,
    encoder: Annotated[bool, typer.Option("--encoder", help="Encode images for SGLang.")] = False,
    max_message_mib: Annotated[
        int | None,
        typer.Option(
            envvar="ENGINEBAY_MAX_MESSAGE_MIB",
            min=1,
            max=2047,
            help="The largest gRPC message or HTTP body [default: 50; as an encoder, 256].",
        ),
    ] = None,
    tls_cert: Annotated[Path | None, _pem("ENGINEBAY_TLS_CERT", "A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, _pem("ENGINEBAY_TLS_KEY", "Its PEM private key.")] = None,
    log_level: Annotated[LogLevel, typer.Option(envvar=logs.LEVEL_VARIABLE)] = LogLevel["info"],
    log_format: Annotated[LogFormat, typer.Option(envvar=logs.FORMAT_VARIABLE)] = LogFormat["text"],
) -> None:
    """Serve one model: the one named here, or the one that LocalAI's LoadModel names.

    `serve MODEL` listens for HTTP, and for gRPC too if --addr is given. Without MODEL, --host,
    --port or --http, only gRPC listens.
    """
    os.environ |= {logs.LEVEL_VARIABLE: log_level.value, logs.FORMAT_VARIABLE: log_format.value}
    logs.configure_logging()
    hide_torch()
    if (tls_cert is None) != (tls_key is None):
        fail("--tls-cert and --tls-key go together; give both")
    if router and encoder:
        fail("an encoder does not generate; run --router and --encoder as two processes")
    options = [*(option or ()), *([f"max_model_len:{max_model_len}"] if max_model_len else ())]
    options += [f"model_aliases:{' '.join(alias)}"] if alias else []
    try:
        source = only_model(named_model, model)
        spec = _read_spec(source, config, options, engine_args, name, encoder)
        # Only a token lets a router worker take its model from LoadModel.
        needs_model = encoder or options or engine_args or name or (router and not api_key)
        if spec is None and needs_model:
            fail("these flags need a model; add MODEL, --model or --config")
        if spec is None and (host or port):
            fail("--host and --port need a model; add MODEL, or use --http to wait for LoadModel")
        is_for_peers = router or encoder
        http_address = _http_address(http, host, port, bool(named_model) and not is_for_peers)
        is_http_only = http_address and spec and not (addr or is_for_peers)
        server_config = ServerConfig(
            engine=current_engine(),
            grpc=None if is_http_only else Address.parse(addr or DEFAULT_ADDRESS),
            http=http_address,
            spec=spec,
            router=router,
            encoder=encoder,
            token=api_key,
            trusts_remote_callers=trust_remote_callers,
            tls=Tls(tls_cert, tls_key) if tls_cert and tls_key else None,
            max_message_bytes=(max_message_mib or (256 if encoder else 50)) * MIB,
            cors_origins=tuple(map(_read_origin, cors_origin or ())),
            allowed_hosts=tuple(map(_read_host, allowed_host or ())),
            public_metrics=public_metrics,
        )
    except (LoadError, ValueError) as error:
        fail(str(error))
    uvloop.run(_serve_and_exit(server_config))


def _http_address(
    http: str | None, host: str | None, port: int | None, is_implied: bool
) -> Address | None:
    if http and (host or port):
        fail("--http says the same as --host and --port; give one or the other")
    if http:
        return Address.parse(http)
    if host or port or is_implied:
        return Address((host or DEFAULT_HTTP.host).strip("[]"), port or DEFAULT_HTTP.port)
    return None


def _read_origin(text: str) -> str:
    """Browsers send exactly SCHEME://HOST[:PORT], so anything else would never match."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/,*\s]+", origin):
        fail(f"--cors-origin {text!r} is not an origin such as http://localhost:5173, or *")
    return origin


def _read_host(text: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+(:\d+)?", text):
        fail(f"--allowed-host {text!r} is not one name such as llm.example.com, or *")
    return text.lower()


def _read_spec(
    model: str | None,
    config: Path | None,
    options: list[str],
    engine_args: str,
    name: str,
    is_encoder: bool,
) -> ModelSpec | None:
    if model and config:
        fail("--config names a model too; give either it or the model")
    if config:
        from ..localai.config.model_yaml import read_model_yaml

        spec = read_model_yaml(config, current_engine())
    elif model:
        spec = ModelSpec(model=model)
    else:
        return None
    return replace(
        spec,
        name=name or spec.name,
        options=(*spec.options, *options, *(["task:encode_images"] if is_encoder else [])),
        engine_args=spec.engine_args | read_engine_args(engine_args, "--engine-args"),
    )


async def _serve_and_exit(config: ServerConfig) -> None:
    status = await process.serve(config)
    logging.shutdown()
    os._exit(status)  # An orderly exit would wait for any thread that is still at work.
