"""Heavy inputs, and a watch on what each does to a server.

`python -m tests.programs.heavy` prints a table.

Each input is a function of a `Target`. It builds its requests and returns the function that sends
them and checks their outcomes, so that the client's own work does not count as the server's delay.
"""

import base64
import contextlib
import io
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
from PIL import Image

from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import free_address
from tests.checkpoints import GRANITE, SMOLVLM, fetch
from tests.harness import Code, Server, call_http, chat, raw, run_server, script, wait_until

MB = 1_000_000
TIMEOUT = 500
YES_OR_NO = 'root ::= "yes" | "no"'


@dataclass
class Target:
    server: Server
    http: str

    def post(self, path, body):
        """The status and the reply. A body that is not bytes yet is sent as JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        response = call_http("POST", f"http://{self.http}{path}", body=data, timeout=TIMEOUT)
        return response.status, response.data

    def post_all(self, path, bodies):
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(lambda body: self.post(path, body), bodies))

    def call_all(self, method, requests):
        """Each call's status and details."""
        calls = [self.server.future(method, request) for request in requests]
        return [(call.code(), call.details()) for call in calls]

    def forks(self):
        """The grammar worker's jobs."""
        children = psutil.Process(self.server.process.pid).children()
        workers = [child for child in children if "constraints.worker" in " ".join(child.cmdline())]
        return [fork for worker in workers for fork in worker.children()]


@contextlib.contextmanager
def target(model, *options, engine="scripted"):
    address = free_address()
    flags = [word for option in options for word in ("-o", option)]
    with run_server("--model", model, "--http", address, *flags, engine=engine) as server:
        yield Target(server, address)


@dataclass
class Harm:
    growth: int = 0
    """Of the memory of all the server's processes, at its peak."""
    health_seconds: float = 0.0
    plain_seconds: float = 0.0


def memory_of(server):
    """Pages that a fork shares with its parent count once."""
    total = 0
    for process in [psutil.Process(server.process.pid), *server.descendants()]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def watch(server, send, max_growth):
    """Runs `send` beside Health and a plain request. Past `max_growth`, the server is killed."""
    harm, done, before = Harm(), threading.Event(), memory_of(server)

    def measure():
        while not done.wait(0.1):
            harm.growth = max(harm.growth, memory_of(server) - before)
            if harm.growth > max_growth:
                server.process.kill()
                raise AssertionError(f"memory grew by {harm.growth // MB} MB")

    def slowest(*call):
        seconds = 0.0
        while not seconds or not done.wait(0.1):
            started_at = time.monotonic()
            server.call(*call, timeout=TIMEOUT)
            seconds = max(seconds, time.monotonic() - started_at)
        return seconds

    with ThreadPoolExecutor(3) as pool:
        memory, health = pool.submit(measure), pool.submit(slowest, "Health")
        plain = pool.submit(slowest, "Predict", raw("Hi", Tokens=2))
        try:
            send()
        finally:
            done.set()
            memory.result()
        harm.health_seconds, harm.plain_seconds = health.result(), plain.result()
    assert server.process.poll() is None
    return harm


def expecting(outcomes, status, words=""):
    """`outcomes` come from `call_all` or `post_all`."""
    for code, details in outcomes:
        assert code == status and words in str(details), (code, details[:300])


def optional_letters(count):
    """Spelled without `?`, which is counted before anything is compiled."""
    return json.dumps({"type": "string", "pattern": f"^{'(a|)' * count}$"})


def a_schema_of_30000_properties(target):
    properties = {f"p{index}": {} for index in range(30_000)}
    request = raw(
        "Hi", Grammar=json.dumps({"properties": properties, "additionalProperties": False})
    )
    # So many are validated afterwards, and take no room in the grammar.
    return lambda: expecting(target.call_all("Predict", [request]), Code.OK)


def a_pattern_of_30000_optional_letters(target):
    request = raw("Hi", Grammar=json.dumps({"type": "string", "pattern": f"^{'a?' * 30_000}$"}))
    return lambda: expecting(
        target.call_all("Predict", [request]), Code.INVALID_ARGUMENT, "repetitions"
    )


def a_pattern_that_outgrows_its_memory(target):
    request = raw("Hi", Grammar=optional_letters(30_000))
    return lambda: expecting(
        target.call_all("Predict", [request]), Code.INVALID_ARGUMENT, "max_grammar_memory_bytes"
    )


def eight_compiles_whose_clients_leave(target):
    requests = [raw("Hi", Grammar=optional_letters(15_000 + index)) for index in range(8)]

    def send():
        calls = [target.server.future("Predict", request) for request in requests]
        wait_until(target.forks, TIMEOUT)
        for call in calls:
            call.cancel()
        target.server.predict(raw("Hi", Grammar=YES_OR_NO))
        wait_until(lambda: not target.forks(), 60)

    return send


def a_large_grammar_with_n_128(target):
    words = " | ".join(f'"{index:040b}"' for index in range(0, 10**7, 997))
    body = {"prompt": "Hi", "n": 128, "max_tokens": 2, "grammar": f"root ::= {words}"}
    return lambda: expecting(target.post_all("/v1/completions", [body]), 200)


def eight_texts_of_4_mb_to_tokenize(target):
    requests = [raw("Some words, and more. " * 180_000)] * 8
    return lambda: expecting(target.call_all("TokenizeString", requests), Code.OK)


def a_million_short_messages(target):
    request = chat("a")
    request.MergeFromString(
        pb.PredictOptions(Messages=request.Messages).SerializeToString() * 10**6
    )
    body = json.dumps({"messages": [{"role": "user", "content": "a"}] * 10**6}).encode()

    def send():
        expecting(target.call_all("Predict", [request]), Code.INVALID_ARGUMENT, "max_body_values")
        for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
            expecting(target.post_all(path, [body]), 400, "max_body_values")
        expecting(
            target.call_all("Predict", [chat(*"a" * 20_000)]), Code.INVALID_ARGUMENT, "max_mess"
        )

    return send


def a_very_large_unstreamed_reply(target):
    def body(repeat):
        messages = [{"role": "user", "content": script(" a", repeat=repeat)}]
        return {"messages": messages, "n": 128, "logprobs": True, "top_logprobs": 1}

    return lambda: expecting(target.post_all("/v1/chat/completions", [body(2000)]), 200)


def twenty_grpc_bodies_of_45_mb(target):
    requests = [raw("a" * 45 * MB)] * 20

    def send():
        for code, details in target.call_all("Predict", requests):
            words = "max_memory_bytes" if code == Code.RESOURCE_EXHAUSTED else "max_model_len"
            assert words in details

    return send


def twenty_http_bodies_of_45_mb(target):
    bodies = [json.dumps({"prompt": "a" * 45 * MB}).encode()] * 20
    return lambda: expecting(target.post_all("/v1/completions", bodies), 400, "max_model_len")


def png(side):
    file = io.BytesIO()
    Image.new("RGB", (side, side), "red").save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def an_image_of_2000_pixels_with_n_128(target):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(2000)}"}}
    body = {"messages": [{"role": "user", "content": [image]}], "n": 128, "max_tokens": 2}
    return lambda: expecting(target.post_all("/v1/chat/completions", [body]), 200)


def five_images_of_64_megapixels(target):
    requests = [chat("What is it?", Images=[png(8000)], Tokens=2)] * 5
    return lambda: expecting(target.call_all("Predict", requests), Code.OK)


def n_128_with_long_outputs(target):
    body = {"prompt": "Hi", "n": 128, "max_tokens": 400, "ignore_eos": True, "stream": True}

    def send():
        url = f"http://{target.http}/v1/completions"
        with call_http("POST", url, json=body, timeout=TIMEOUT, preload_content=False) as events:
            assert events.status == 200
            assert target.server.predict(raw("Hi", Tokens=2, IgnoreEOS=True)).tokens == 2
            assert target.server.state() == "BUSY"  # So the plain request did not wait for the end.

    return send


TEXT_INPUTS = (
    a_schema_of_30000_properties,
    a_pattern_of_30000_optional_letters,
    a_pattern_that_outgrows_its_memory,
    eight_compiles_whose_clients_leave,
    eight_texts_of_4_mb_to_tokenize,
    a_million_short_messages,
    a_very_large_unstreamed_reply,
    twenty_grpc_bodies_of_45_mb,
    twenty_http_bodies_of_45_mb,
)
ENGINE_INPUTS = (a_large_grammar_with_n_128, n_128_with_long_outputs)
IMAGE_INPUTS = (an_image_of_2000_pixels_with_n_128, five_images_of_64_megapixels)


def main(names):
    """Each input meets a new server, as one that has been used has freed memory to reuse."""
    for heavy in (*TEXT_INPUTS, *ENGINE_INPUTS, *IMAGE_INPUTS):
        if names and heavy.__name__ not in names:
            continue
        is_text = heavy in TEXT_INPUTS
        model = fetch(GRANITE, weights=False) if is_text else fetch(SMOLVLM)
        with target(model, engine="scripted" if is_text else "transformers") as fresh:
            fresh.server.predict(raw("Hi", Tokens=2))
            harm = watch(fresh.server, heavy(fresh), 4000 * MB)
        sys.stdout.write(
            f"{heavy.__name__:40} {harm.growth // MB:5} MB   Health {harm.health_seconds:.2f} s   "
            f"plain request {harm.plain_seconds:.2f} s\n"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
