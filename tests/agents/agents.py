"""The five agents: how each runs unattended, and what a model would say to make it do the task."""

import asyncio
import json
import os
import re
from dataclasses import dataclass, field

from PIL import Image

from tests.harness import ROOT
from tests.pdfs import pdf_of

BIN = ROOT / ".venvs/agents/bin"
MANUAL = (ROOT / "docs/clients.md").read_text()
PATCH = """*** Begin Patch
*** Update File: greet.py
@@
-print("Hello")
+print("Goodbye")
*** End Patch"""
LAST_ANSWER = "Nothing else is left to do."


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass
class Agent:
    heading: str
    """Of its section in the manual, whose command is what runs."""
    ask: str
    ask_again: str
    """Both are appended to that command, before the user's words."""
    steps: list[str]
    """The model's calls in the first turn. `{project}` stands for the project's folder."""
    answer: str = "It is done."
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """In its home folder. These two turn off its telemetry and updates."""

    def move_in(self, home):
        for name, text in (self.files | {"project/greet.py": 'print("Hello")\n'}).items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
        Image.new("RGB", (64, 64), "red").save(home / "project/logo.png")
        (home / "project/notes.pdf").write_bytes(pdf_of("The launch is on Tuesday."))

    def script(self, home, delay):
        """For the scripted engine: both turns, of which the first starts after `delay`."""
        script = {"text": LAST_ANSWER}
        for number, text in reversed(list(enumerate([*self.steps, self.answer], 1))):
            text = text.replace("{project}", str(home / "project"))
            script = {"text": f"This is reply {number}.\n\n{text}", "then": script}
        return script | {"delay": delay}

    async def run(self, address, home, words, *, again=False):
        """What it printed. It sees no variable of ours, so it has no key and knows no proxy."""
        lines = re.search(rf"### {self.heading}\n.*?```sh\n(.*?)\n```", MANUAL, re.DOTALL)[1]
        command = f'{lines} {self.ask_again if again else self.ask} "$1"'
        process = await asyncio.create_subprocess_exec(
            *("bash", "-c", command.replace("127.0.0.1:8000", address), "agent", words),
            cwd=home / "project",
            env={"HOME": str(home), "PATH": f"{BIN}:{os.environ['PATH']}"} | self.variables,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output = (await process.communicate())[0].decode()
        assert process.returncode == 0, output
        return output


def _twice(flags, again):
    return {"ask": flags, "ask_again": f"{flags} {again}"}


GREET, LOGO = "{project}/greet.py", "{project}/logo.png"
OLD_AND_NEW = {"old_string": "Hello", "new_string": "Goodbye"}
AGENTS = {
    "codex": Agent(
        "Codex",
        **_twice("exec --skip-git-repo-check", "resume --last"),
        steps=[
            call("functions__exec", input=f"text(await tools.apply_patch({json.dumps(PATCH)}))"),
            call("functions__exec", input=f'image(await tools.view_image({{path: "{LOGO}"}}))'),
        ],
        files={
            ".codex/config.toml": 'sandbox_mode = "workspace-write"\n'
            "check_for_update_on_startup = false\n"
            "analytics.enabled = false\n"
            "features.plugins = false\n"
        },
    ),
    "claude": Agent(
        "Claude Code",
        **_twice("--permission-mode acceptEdits --print", "--continue"),
        steps=[
            call("Read", file_path=GREET),
            call("Edit", file_path=GREET, **OLD_AND_NEW),
            call("Read", file_path=LOGO),
            call("Read", file_path="{project}/notes.pdf"),
            call("ToolSearch", query="select:NotebookEdit"),
        ],
        variables={"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "ENABLE_TOOL_SEARCH": "true"},
    ),
    "opencode": Agent(
        "opencode",
        **_twice("run --pure", "--continue"),
        steps=[
            call("read", filePath=GREET),
            call("edit", filePath=GREET, oldString="Hello", newString="Goodbye"),
            call("read", filePath=LOGO),
        ],
        variables={
            f"OPENCODE_DISABLE_{what}": "1"
            for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        },
    ),
    "qwen": Agent(
        "Qwen Code",
        **_twice("--approval-mode auto-edit", "--continue"),
        steps=[
            call("read_file", file_path=GREET),
            call("edit", file_path=GREET, **OLD_AND_NEW),
            call("read_file", file_path=LOGO),
        ],
        variables={"QWEN_USAGE_STATISTICS_ENABLED": "false", "QWEN_TELEMETRY_ENABLED": "false"},
        files={".qwen/settings.json": '{"general": {"enableAutoUpdate": false}}'},
    ),
    # It has no tools, so none returns an image, and the edit is part of its answer.
    "aider": Agent(
        "aider",
        ask="--yes-always --no-git --no-pretty greet.py --message",
        ask_again="--yes-always --no-git --no-pretty greet.py --restore-chat-history --message",
        steps=[],
        answer='greet.py\n```\nprint("Goodbye")\n```',
        variables={
            f"AIDER_{what}": "false"
            for what in ("ANALYTICS", "CHECK_UPDATE", "SHOW_MODEL_WARNINGS", "SHOW_RELEASE_NOTES")
        }
        | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        # With an empty list of prices, it would fetch one.
        files={".aider/caches/model_prices_and_context_window.json": '{"none": {}}'},
    ),
}
