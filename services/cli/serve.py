"""`enginebay serve`."""

import enum
import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop
from msgspec.structs import replace

from ...common import logs
from ...common.config.options import read_engine_args
from ...common.config.schema import ModelSpec
from ...common.errors import LoadError
from ...common.grpc_auth import token_from_environment
from ...common.limits import MIB
from ..server import process
from ..server.config import Address, ServerConfig, Tls
from .arguments import (
    ConfigArgument,
    EngineArgsArgument,
    ModelArgument,
    OptionsArgument,
    current_engine,
    fail,
    hide_torch,
)

DEFAULT_ADDRESS = "localhost:50051"
LogLevel = enum.StrEnum("LogLevel", ["debug", "info", "warning", "error"])
LogFormat = enum.StrEnum("LogFormat", ["text", "json"])


def _address(help: str) -> Any:
    return typer.Option(metavar="HOST:PORT", help=help)


def _pem(variable: str, help: str) -> Any:
    return typer.Option(envvar=variable, exists=True, dir_okay=False, help=help)


def serve(
    addr: Annotated[
        str | None, _address(f"Where gRPC listens [default: {DEFAULT_ADDRESS}].")
    ] = None,
    model: ModelArgument = None,
    config: ConfigArgument = None,
    option: OptionsArgument = None,
    engine_args: EngineArgsArgument = "",
    name: Annotated[str, typer.Option(help="What HTTP and router clients call the model.")] = "",
    http: Annotated[
        str | None, _address("Serve the OpenAI API too; alone, without --addr.")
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
    """Serve one model: the one named here, or the one that LoadModel names."""
    os.environ |= {logs.LEVEL_VARIABLE: log_level.value, logs.FORMAT_VARIABLE: log_format.value}
    logs.configure_logging()
    hide_torch()
    token = token_from_environment()
    if (tls_cert is None) != (tls_key is None):
        fail("--tls-cert and --tls-key go together; give both")
    if router and encoder:
        fail("an encoder does not generate; run --router and --encoder as two processes")
    try:
        spec = _read_spec(model, config, option or [], engine_args, name, encoder)
        # Only a token lets a router worker take its model from LoadModel.
        needs_model = encoder or option or engine_args or name or (router and not token)
        if spec is None and needs_model:
            fail("these flags need a model; add --model or --config")
        is_http_only = http and spec and not (addr or router or encoder)
        server_config = ServerConfig(
            engine=current_engine(),
            grpc=None if is_http_only else Address.parse(addr or DEFAULT_ADDRESS),
            http=Address.parse(http) if http else None,
            spec=spec,
            router=router,
            encoder=encoder,
            token=token,
            tls=Tls(tls_cert, tls_key) if tls_cert and tls_key else None,
            max_message_bytes=(max_message_mib or (256 if encoder else 50)) * MIB,
        )
    except (LoadError, ValueError) as error:
        fail(str(error))
    uvloop.run(_serve_and_exit(server_config))


def _read_spec(
    model: str | None,
    config: Path | None,
    options: list[str],
    engine_args: str,
    name: str,
    is_encoder: bool,
) -> ModelSpec | None:
    if model and config:
        fail("--model and --config each name a model; give one")
    if config:
        from ..localai.model_yaml import read_model_yaml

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
