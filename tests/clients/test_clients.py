"""Five coding tools each edit a file through the server, with the model's tokens scripted."""

import base64
import json
import os
import re
import struct
import subprocess
import zlib
from pathlib import Path

import pytest
import tokenizers

from support.harness import IM_END, QWEN, ScriptedEngine, serve, write_qwen_checkpoint
from tests.server.calls import written
from warpdecode.cli.serve import build_app
from warpdecode.options import ServerOptions
from warpdecode.protocol import EngineStats
from warpdecode.server.conversation import CallSyntax

pytestmark = pytest.mark.clients
MODEL, KEY, CONTEXT = "Qwen/Qwen3.6-35B-A3B-FP8", "test-key", 65536
TASK = "In hello.py, change the greeting"
BEFORE, AFTER = '    print("hello")', '    print("adiós")\n    return 0'
FAREWELL, FOLLOW_UP = "The greeting is changed.", "Are you sure of it?"
KEEP = {"preserve_thinking": True}  # Without it, a follow-up would drop the earlier reasoning.
SETTINGS = Path(__file__).parents[2] / "docs" / "clients.md"


class Task:
    """A project, a throwaway home and a server, for one tool."""

    def __init__(self, folder, tools, url, engine, tokenizer):
        self.home, self.project = folder / "home", folder / "project"
        self.file = self.project / "hello.py"
        self.url, self._tools, self._engine, self._tokenizer = url, tools, engine, tokenizer
        self.home.mkdir()
        self.project.mkdir()
        self.file.write_text(f"def main():\n{BEFORE}\n")
        subprocess.run(["git", "init", "--quiet"], cwd=self.project, check=True)

    def configure(self, name, settings):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(settings if isinstance(settings, str) else json.dumps(settings))
        return path

    def screenshot(self):
        """A black PNG of 8 by 8 pixels."""
        header, rows = struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0), zlib.compress(bytes(72))
        image = b"\x89PNG\r\n\x1a\n"
        for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND"):
            image += (
                struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
            )
        (self.project / "shot.png").write_bytes(image)
        return self.project / "shot.png"

    def last_turn(self):
        """The last prompt that had tools, which is not that of a side request."""
        prompts = (self._tokenizer.decode(request.prompt) for request in self._engine.requests)
        return [prompt for prompt in prompts if "<tools>" in prompt][-1]

    def shows_first_thought(self):
        return "<think>\nThought 0.\n</think>" in self.last_turn()

    def script(self, *calls, text=FAREWELL):
        """One call in each turn, and then text. Side requests offer no tools, and get the text."""

        def reply(request):
            prompt = self._tokenizer.decode(request.prompt)
            turn = prompt.count("<tool_response>")
            if "<tools>" in prompt and turn < len(calls):
                output = f"Next step.\n\n{written(CallSyntax.XML, calls[turn])}"
            else:
                output = text
            if prompt.endswith("<think>\n"):
                output = f"Thought {turn}.\n</think>\n\n{output}"
            return [*self._tokenizer.encode(output).ids, IM_END]

        self._engine.script = reply

    def run(self, *command, stdin="", **environment):
        folders = [self._tools / "node_modules/.bin", self._tools / "aider/bin", os.defpath]
        environment |= {"HOME": str(self.home), "PATH": os.pathsep.join(map(str, folders))}
        result = subprocess.run(
            command,
            cwd=self.project,
            env=environment | {"LANG": "C.UTF-8"},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=300,
        )
        output = result.stdout + result.stderr
        assert self.file.read_text(encoding="utf-8") == f"def main():\n{AFTER}\n", output
        assert result.returncode == 0 and FAREWELL in output, output


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, engine = write_qwen_checkpoint(tmp_path_factory.mktemp("qwen")), ScriptedEngine()
    engine.stats = EngineStats(num_slots=8)
    engine.set_context(CONTEXT)
    template = QWEN / "chat_templates" / "qwen3_6_v2.jinja"
    options = ServerOptions(folder, MODEL, chat_template=template, api_keys=(KEY,))
    with serve(build_app(options, engine)) as running:
        yield running.url, engine, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture
def task(request, tmp_path, server):
    return Task(tmp_path, Path(request.config.getoption("--clients")).resolve(), *server)


def test_aider(task):
    edit = f"<<<<<<< SEARCH\n{BEFORE}\n=======\n{AFTER}\n>>>>>>> REPLACE"
    task.script(text=f"{FAREWELL}\n\nhello.py\n```python\n{edit}\n```\n")
    card = {"max_input_tokens": CONTEXT, "litellm_provider": "openai", "mode": "chat"}
    metadata = task.configure("metadata.json", {f"openai/{MODEL}": card})
    task.run(
        *("aider", "--model", f"openai/{MODEL}", "--model-metadata-file", metadata),
        *("--edit-format", "diff", "--yes-always", "--no-git", "--no-analytics"),
        *("--no-check-update", "--no-show-release-notes", "--no-show-model-warnings"),
        *("--message", TASK, "hello.py"),
        OPENAI_API_BASE=f"{task.url}/v1",
        OPENAI_API_KEY=KEY,
        LITELLM_LOCAL_MODEL_COST_MAP="True",
    )


def test_opencode(task):
    path = {"filePath": str(task.file)}
    task.script(
        ("read", path | {"limit": 50}), ("edit", path | {"oldString": BEFORE, "newString": AFTER})
    )
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{task.url}/v1", "apiKey": KEY},
        "models": {MODEL: {"limit": {"context": CONTEXT, "output": 8192}, "options": KEEP}},
    }
    settings = {"share": "disabled", "permission": {"edit": "allow"}}
    settings |= {"enabled_providers": ["local"], "provider": {"local": provider}}
    (task.project / "opencode.json").write_text(json.dumps(settings))
    features = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    off = {f"OPENCODE_DISABLE_{feature}": "1" for feature in features}
    command = ("opencode", "run", "--pure", "-m", f"local/{MODEL}")
    for turn in [(TASK,), ("--continue", FOLLOW_UP)]:
        task.run(*command, *turn, **off, npm_config_offline="true")
        assert task.shows_first_thought() and turn[-1] in task.last_turn()


def test_qwen_code(task):
    path = {"file_path": str(task.file)}
    task.script(("read_file", path), ("edit", path | {"old_string": BEFORE, "new_string": AFTER}))
    settings = {
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "general": {"enableAutoUpdate": False},
        "model": {"generationConfig": {"contextWindowSize": CONTEXT, "extra_body": KEEP}},
    }
    task.configure(".qwen/settings.json", settings)
    for turn in [(TASK,), ("--continue", FOLLOW_UP)]:
        task.run(
            *("qwen", "--auth-type", "openai", "--approval-mode", "auto-edit", *turn),
            OPENAI_BASE_URL=f"{task.url}/v1",
            OPENAI_API_KEY=KEY,
            OPENAI_MODEL=MODEL,
        )
        assert task.shows_first_thought() and turn[-1] in task.last_turn()


def run_codex(task, *flags):
    """With the two files that the docs give."""
    section = SETTINGS.read_text(encoding="utf-8").split("## Codex")[1]
    settings, catalog = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    offline = """
        check_for_update_on_startup = false
        analytics.enabled = false
        features = { plugins = false, apps = false }
    """
    task.configure(
        ".codex/config.toml", offline + settings.replace("http://127.0.0.1:8000", task.url)
    )
    task.configure(".codex/local-models.json", catalog)
    task.run("codex", "exec", *flags, "--sandbox", "workspace-write", TASK, LOCAL_KEY=KEY)
    assert task.shows_first_thought()


def test_codex_edits_through_the_shell(task):
    command = f"cat > hello.py <<'END'\ndef main():\n{AFTER}\nEND"
    task.script(("exec_command", {"cmd": command, "yield_time_ms": 9000}))
    run_codex(task)


def test_codex_edits_with_apply_patch_after_a_screenshot(task):
    image, added = task.screenshot(), AFTER.replace("\n", "\n+")
    patch = f"*** Begin Patch\n*** Update File: hello.py\n@@\n-{BEFORE}\n+{added}\n*** End Patch\n"
    task.script(("view_image", {"path": str(image)}), ("apply_patch", {"input": patch}))
    run_codex(task, "--image", image)
    assert '"name": "apply_patch"' in task.last_turn()
    assert task.last_turn().count("[image omitted") == 2  # The user's, and the tool's.


def test_claude_code_edits_after_a_screenshot(task):
    image, path = task.screenshot(), {"file_path": str(task.file)}
    edit = {"old_string": BEFORE, "new_string": AFTER, "replace_all": False}
    task.script(("Read", {"file_path": str(image)}), ("Read", path), ("Edit", path | edit))
    data = base64.b64encode(image.read_bytes()).decode()
    pasted = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": data},
    }
    for flags, text in [((), TASK), (("--continue",), FOLLOW_UP)]:
        blocks = [{"type": "text", "text": text}]
        message = {"role": "user", "content": blocks if flags else [pasted, *blocks]}
        task.run(
            *("claude", "-p", "--permission-mode", "acceptEdits", "--verbose", *flags),
            *("--input-format", "stream-json", "--output-format", "stream-json"),
            stdin=json.dumps({"type": "user", "message": message}) + "\n",
            ANTHROPIC_BASE_URL=task.url,
            ANTHROPIC_AUTH_TOKEN=KEY,
            ANTHROPIC_MODEL=MODEL,
            ANTHROPIC_DEFAULT_HAIKU_MODEL=MODEL,
            CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT),
            CLAUDE_CODE_EXTRA_BODY=json.dumps(KEEP),
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_TELEMETRY="1",
            DISABLE_AUTOUPDATER="1",
        )
        assert task.shows_first_thought() and text in task.last_turn()
        assert task.last_turn().count("[image omitted") == 2  # The user's, and the tool's.
