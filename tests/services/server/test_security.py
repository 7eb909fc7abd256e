import logging
import subprocess

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha import reflection_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from enginebay.common.logs import TextFormatter
from enginebay.services.grpc.rpc import Stub
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import SERVICE, BackendError, free_address, spawned
from tests.harness import RUN_SH, Code, call_http, refused, run_server


def reflected_methods(server):
    """Every method that the server itself says it has."""
    stub = reflection_pb2_grpc.ServerReflectionStub(server.channel)
    database = ProtoReflectionDescriptorDatabase(server.channel)
    database._stub.ServerReflectionInfo = lambda requests: stub.ServerReflectionInfo(
        requests, metadata=server.metadata
    )
    pool = DescriptorPool(database)
    services = map(pool.FindServiceByName, database.get_services())
    return [f"/{service.full_name}/{m.name}" for service in services for m in service.methods]


def first_status(server, method, metadata):
    call = server.channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=10)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return Code.OK


@pytest.mark.parametrize("mode", ["--router", "--encoder"])
def test_every_rpc_but_the_standard_health_check_needs_the_token(tokenizer_only, mode):
    with run_server("--model", tokenizer_only, mode, token="sesame") as server:
        methods = reflected_methods(server)
        assert len({method.split("/")[1] for method in methods}) == 5
        assert "/backend.Backend/Health" in methods
        for method in methods:
            is_exempt = method.startswith("/grpc.health.v1.")
            for header in ("", "sesame", "Bearer sesam", "Bearer sesame!", "Basic sesame"):
                status = first_status(server, method, [("authorization", header)] if header else [])
                assert (status == Code.UNAUTHENTICATED) != is_exempt, (method, header)
            assert first_status(server, method, server.metadata) != Code.UNAUTHENTICATED
        with refused(Code.UNAUTHENTICATED, "invalid token"):
            list(Stub(server.channel, SERVICE).PredictStream(pb.PredictOptions()))


def test_a_checkpoints_code_runs_only_when_trusted(tokenizer_only, tmp_path):
    model, witness = tmp_path / "model", tmp_path / "ran"
    model.mkdir()
    (model / "tokenizer.json").symlink_to(f"{tokenizer_only}/tokenizer.json")
    (model / "config.json").write_text('{"model_type": "homemade"}')
    (model / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": [null, "mine.Mine"]}}'
    )
    (model / "mine.py").write_text(
        f"open({str(witness)!r}, 'w')\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class Mine(PreTrainedTokenizerFast): pass\n"
    )
    with run_server(env={"HF_MODULES_CACHE": str(tmp_path / "modules")}) as server:
        with pytest.raises(BackendError, match="trust_remote_code"):
            server.load_model(str(model))
        assert not witness.exists()
        server.load_model(str(model), TrustRemoteCode=True)
        assert witness.exists()


def test_tls_covers_grpc_and_http(tokenizer_only, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-out", certificate, "-keyout", key],
        check=True,
        capture_output=True,
    )
    address, http = free_address(), free_address()
    command = [RUN_SH, "--engine=scripted", "--addr", address, "--http", http]
    credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
    with (
        spawned([*command, "--tls-cert", str(certificate), "--tls-key", str(key)]),
        grpc.secure_channel(address, credentials) as secure,
        grpc.insecure_channel(address) as plain,
    ):
        options = pb.ModelOptions(Model=tokenizer_only)
        assert Stub(secure, SERVICE).LoadModel(options, wait_for_ready=True, timeout=60).success
        with refused(Code.UNAVAILABLE):
            Stub(plain, SERVICE).Health(pb.HealthMessage())
        assert call_http("GET", f"https://{http}/health", ca_certs=certificate).status == 200


def test_a_callers_text_cannot_forge_a_log_line():
    record = logging.makeLogRecord({"msg": "cannot load %s", "args": ("a\nERROR \x1b[2J",)})
    assert TextFormatter().format(record).endswith("cannot load a\\x0aERROR \\x1b[2J")
