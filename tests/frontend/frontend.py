"""Runs a real LocalAI on loopback, with nothing outside for it to contact."""

import contextlib
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import openai
import psutil
import yaml

from enginebay.services.localai.client import free_address, spawned
from enginebay.services.localai.registration.backends_dir import BackendsDir
from tests.checkpoints import fetch
from tests.harness import ROOT, RUN_SH, call_http, is_running, read_url, wait_until

LOCALAI_BIN = os.environ.get("LOCALAI_BIN") and os.path.abspath(os.environ["LOCALAI_BIN"])

FOLDERS = {
    "LOCALAI_MODELS_PATH": "models",
    "LOCALAI_BACKENDS_PATH": "backends",
    "LOCALAI_BACKENDS_SYSTEM_PATH": "system",
    "LOCALAI_DATA_PATH": "data",
    "LOCALAI_CONFIG_DIR": "config",
    "LOCALAI_GENERATED_CONTENT_PATH": "generated",
    "LOCALAI_UPLOAD_PATH": "uploads",
    "HOME": "home",
}
TURNED_OFF = ("GALLERY_ENDPOINT", "WEBUI", "RUNTIME_SETTINGS", "AGENTS", "ASSISTANT", "MCP")
SETTINGS = {
    "LOCALAI_GALLERIES": "[]",
    "LOCALAI_BACKEND_GALLERIES": "[]",
    "LOCALAI_AUTOLOAD_GALLERIES": "false",
    "LOCALAI_AUTOLOAD_BACKEND_GALLERIES": "false",
    **{f"LOCALAI_DISABLE_{part}": "true" for part in TURNED_OFF},
    "LOCALAI_MODEL_LOAD_FAILURE_COOLDOWN": "0s",
    "LOCALAI_MAX_ACTIVE_BACKENDS": "1",
    "LOCALAI_LOG_LEVEL": "debug",  # Backends' output shows only at this level.
    "HF_HUB_OFFLINE": "1",
}


class Site:
    """The folders of one LocalAI."""

    def __init__(self, path):
        self.path = path
        self.models, self.backends = path / "models", path / "backends"
        for folder in FOLDERS.values():
            (path / folder).mkdir(parents=True, exist_ok=True)
        # Nothing is inherited: LocalAI honours names as plain as ADDRESS, MODELS and TOKEN.
        self.env = {name: str(path / folder) for name, folder in FOLDERS.items()}
        self.env |= SETTINGS | {"PATH": os.environ["PATH"]}

    def register(self, *flags):
        subprocess.run([RUN_SH, "register", self.backends, "--no-check", *flags], check=True)

    def register_scripted(self):
        BackendsDir(self.backends).add("scripted", [RUN_SH, "--engine", "scripted"], ROOT)

    def link(self, checkpoint, weights=True):
        """A name of one segment, as LocalAI asks the hub about any `a/b`, even a local one."""
        link = self.models / checkpoint.rpartition("/")[2]
        if not link.exists():
            link.symlink_to(fetch(checkpoint, weights=weights))
        return link.name

    def add_model(self, name, backend, checkpoint, **keys):
        parameters = {"model": self.link(checkpoint, backend != "scripted"), "temperature": 0}
        config = {"name": name, "backend": backend, "parameters": parameters}
        config |= {"template": {"use_tokenizer_template": True}} | keys
        (self.models / f"{name}.yaml").write_text(yaml.safe_dump(config))

    def command(self, *args, **kwargs):
        command = [LOCALAI_BIN, *map(str, args)]
        return subprocess.run(
            command, env=self.env, cwd=self.path, capture_output=True, text=True, **kwargs
        )

    @contextlib.contextmanager
    def run(self):
        address = free_address()
        log_path = self.path / f"{address}.log"
        env = self.env | {"LOCALAI_ADDRESS": address}
        with (
            log_path.open("wb") as log,
            spawned(
                [LOCALAI_BIN, "run"], env=env, cwd=self.path, stdout=log, stderr=log
            ) as process,
        ):
            localai = LocalAI(f"http://{address}", process, log_path)
            wait_until(localai.is_ready, 120)
            with localai.openai:
                yield localai


@dataclass
class Turn:
    """An assistant's turn, streamed or not."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list = field(default_factory=list)
    finish_reason: str | None = None
    usage: tuple | None = None
    """Prompt tokens and generated tokens."""

    @property
    def calls(self):
        return [(call["name"], json.loads(call["arguments"])) for call in self.tool_calls]

    def add(self, part, finish_reason):
        self.content += part.content or ""
        self.reasoning += (part.model_extra or {}).get("reasoning") or ""
        self.finish_reason = finish_reason or self.finish_reason


class LocalAI:
    def __init__(self, url, process, log_path: Path):
        self.url, self.process, self._log_path = url, process, log_path
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @property
    def log(self):
        return re.sub(r"\x1b\[[0-9;]*m", "", self._log_path.read_text(errors="replace"))

    def is_ready(self):
        assert self.process.poll() is None, self.log[-4000:]
        return read_url(f"{self.url}/readyz") is not None

    def capabilities(self):
        models = call_http("GET", f"{self.url}/v1/models/capabilities").json()["data"]
        return {model["id"]: set(model["capabilities"] or ()) for model in models}

    def backend_processes(self):
        return list(filter(is_running, psutil.Process(self.process.pid).children(recursive=True)))

    def post_text(self, route, **body):
        response = call_http("POST", self.url + route, json=body)
        assert response.status == 200, response.data.decode()
        return response.data.decode()

    def post(self, route, **body):
        return json.loads(self.post_text(route, **body))

    def events(self, route, **body):
        """A streamed answer, as server-sent events or as JSON lines."""
        lines = self.post_text(route, stream=True, **body).split("\n")
        payloads = (line.removeprefix("data: ") for line in lines)
        return [json.loads(payload) for payload in payloads if payload.startswith("{")]

    def chat(self, model, *turns, stream=False, **fields):
        messages = [{"role": "user", "content": t} if isinstance(t, str) else t for t in turns]
        fields |= {"model": model, "messages": messages}
        return self._stream_chat(fields) if stream else self._unary_chat(fields)

    def _unary_chat(self, fields):
        reply = self.openai.chat.completions.create(**fields)
        (choice,) = reply.choices
        turn = Turn(usage=(reply.usage.prompt_tokens, reply.usage.completion_tokens))
        turn.add(choice.message, choice.finish_reason)
        for call in choice.message.tool_calls or ():
            turn.tool_calls.append({"id": call.id, **call.function.to_dict()})
        return turn

    def _stream_chat(self, fields):
        turn, calls = Turn(), {}
        options = {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in self.openai.chat.completions.create(**fields, **options):
            if chunk.usage:
                turn.usage = (chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
            for choice in chunk.choices:
                turn.add(choice.delta, choice.finish_reason)
                for piece in choice.delta.tool_calls or ():
                    call = calls.setdefault(piece.index, {"id": "", "name": "", "arguments": ""})
                    call["id"] = piece.id or call["id"]
                    call["name"] += piece.function.name or ""
                    call["arguments"] += piece.function.arguments or ""
        turn.tool_calls = list(calls.values())
        return turn
