"""Spawns run.sh as LocalAI does, and streams a tool call round trip over gRPC.

Arguments go to run.sh, so `--engine vllm` runs the same conversation on vLLM.
"""

import json
import sys
from pathlib import Path

from enginebay.services.cli.conversation import Conversation
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import BackendError, spawn_backend

RUN_SH = Path(__file__).resolve().parent.parent / "run.sh"
MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "What is 1234 times 5678? Use the calculator."
MULTIPLY = {
    "name": "multiply",
    "description": "Multiply two numbers.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
        "required": ["a", "b"],
    },
}


def multiply(a: float, b: float) -> str:
    return json.dumps({"product": a * b})


def main() -> None:
    tools = json.dumps([{"type": "function", "function": MULTIPLY}])
    print(f"Loading {MODEL}. The first run downloads 0.7 GB.\n", file=sys.stderr)  # noqa: T201
    with spawn_backend([str(RUN_SH), "--log-level", "warning", *sys.argv[1:]]) as client:
        client.load(pb.ModelOptions(Model=MODEL))
        conversation = Conversation(client, pb.PredictOptions(Tools=tools, Tokens=128))
        conversation.add("user", QUESTION)
        conversation.show("user", QUESTION)
        conversation.end_line()
        calls = conversation.answer()
        if not calls:
            sys.exit("the model called no tool")
        for call in calls:
            result = multiply(**json.loads(call.arguments))
            conversation.add("tool", result, tool_call_id=call.id)
            conversation.show("result", result)
            conversation.end_line()
        conversation.answer()


if __name__ == "__main__":
    try:
        main()
    except BackendError as error:
        sys.exit(str(error))
