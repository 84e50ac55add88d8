"""What the model means to write reaches the client, on every API, streamed or not."""

import pytest

from tests.server.apis import RESPONSES, Reply, ask, every_api, streamed_or_not, tools_for
from tests.server.calls import written
from warpdecode.server.conversation import CallSyntax

JSON, XML, _ = CallSyntax
STRING = {"type": "string"}
SAVE = {"properties": {"path": STRING, "text": STRING, "globs": {"type": "array"}}}
OPEN, CLOSE = "<tool_call>\n<function=save>\n", "</function>\n</tool_call>"
PATH = "<parameter=path>\na.py\n</parameter>\n"
MEANT = {"path": "a.py", "text": "x = 1"}
THINKS = {"thinking": {"type": "adaptive"}}


@pytest.fixture
def save(coder, says, route, stream):
    def run(output, schema=SAVE, **fields):
        says(output)
        return ask(coder, route, stream, tools=tools_for(route, "save", schema), **fields)

    return run


@every_api
@streamed_or_not
class TestQwen3Coder:
    def test_a_file_that_mentions_the_syntax_or_a_token_arrives_whole(self, save):
        for text in [
            "Example:\n<parameter=x>\n1\n</parameter>\n</function>\nThe rest.",
            "1\n</parameter>\n<parameter=path>\nother.txt",
            "1\n</parameter>\n</function>\n</tool_call>\nThe rest.",
            f"Example:\n{written(XML, ('save', MEANT), ('save', {'globs': []}))}",
            "A<|im_start|>B<|vision_pad|><|fim_middle|></think>",
            "<svg>\n</text>",
        ]:
            arguments = {"path": "a.py", "text": text}
            reply = save(written(XML, ("save", arguments)))
            assert (reply.text, reply.loaded, reply.is_cut) == ("", [("save", arguments)], False)

    def test_a_slip_gives_the_call_that_was_meant(self, save):
        text = "<parameter=text>\nx = 1\n"
        for output in [
            f"{OPEN}{PATH}{text}</parameter>\n{PATH}{CLOSE}",
            f"{OPEN}{PATH}{PATH}{text}</parameter>\n{CLOSE}",
            f"{OPEN}{PATH}{text}{CLOSE}",
            f"{OPEN}{PATH}{text}</function>",
            f"{OPEN}{PATH}{text}</parameter>",
            f"{OPEN}{PATH}{text}</text>\n{CLOSE}",
            f"{OPEN}<parameter=path>\na.py\n{text}</parameter>\n{CLOSE}",
            f"{OPEN}<parameter=path>\na.py</parameter>\n{text}</parameter>\n{CLOSE}",
            f'<tool_call>\n<function=save\n{PATH}<parameter="text"\nx = 1\n</parameter>\n{CLOSE}',
            f"{OPEN}{PATH}{text}</parameter>\n</function>\n{CLOSE}",
            f"{OPEN}{PATH}{text}</parameter>\n{CLOSE}\n{CLOSE}",
            f"{OPEN}{PATH}{text}</parameter/>\n{CLOSE}",
            f"{OPEN}{PATH}{text}</parameter\n{CLOSE}",
            f"{OPEN}{PATH}{text}</parameter>\n</function_invocation>\n</tool_call>",
            f"{OPEN}{PATH}<parameter=text=x = 1</parameter>\n{CLOSE}",
            f"{OPEN}<parameter=path>a.py</path>\n{text}</parameter>\n{CLOSE}",
            f"{OPEN}<parameter=path>\na.py\n<parameter=text>x = 1</parameter>\n{CLOSE}",
            written(JSON, ("save", MEANT)),
        ]:
            reply = save(output)
            assert (reply.text, reply.loaded, reply.is_cut) == ("", [("save", MEANT)], False), (
                output
            )

    def test_a_call_cut_by_the_limit_is_never_repaired(self, save, ids):
        output = f"{OPEN}{PATH}<parameter=text>\nx = 1\n{CLOSE}"
        reply = save(output, max_tokens=len(ids(output)))
        assert reply.is_cut and 'x = 1"' not in reply.calls[0][1]

    def test_an_end_token_in_a_transcript_does_not_pass_for_the_end_of_the_call(self, save):
        transcript = f"Example:\n{written(XML, ('save', MEANT))}<|im_end|>\nThe rest."
        assert save(written(XML, ("save", {"text": transcript}))).is_cut

    def test_prose_after_a_call_may_mention_its_closers(self, save):
        prose = "\nIt ends with </function></tool_call>"
        reply = save(written(XML, ("save", MEANT)) + prose)
        assert (reply.text, reply.loaded) == (prose, [("save", MEANT)])

    def test_an_edit_in_the_answer_keeps_its_special_tokens(self, save):
        assert save('START = "<|im_start|>"').text == 'START = "<|im_start|>"'

    def test_text_is_converted_only_if_it_would_be_written_back_the_same(self, save):
        texts = {"a": "1.10", "b": "null", "c": '{"a":  1.0}'}
        either = {"type": ["string", "number"]}
        for schema, written_as, meant in [
            ({"additionalProperties": STRING}, texts, texts),
            ({"patternProperties": {".": STRING}}, texts, texts),
            ({"allOf": [{"properties": {"b": STRING}}, {}]}, texts, texts),
            ({}, texts | {"d": '"q"'}, texts | {"b": None, "d": '"q"'}),
            ({"additionalProperties": either}, {"a": "1.10", "b": "1.1"}, {"a": "1.10", "b": 1.1}),
            (SAVE, {"globs": "['*.py', '*.md']"}, {"globs": ["*.py", "*.md"]}),
        ]:
            assert save(written(XML, ("save", written_as)), schema).loaded == [("save", meant)]

    def test_stop_strings_leave_arguments_whole(self, save):
        reply = save(f"On it.\n{written(XML, ('save', MEANT))}\nDone = 1", stop=[" = "])
        assert (reply.text, reply.loaded) == ("On it.\nDone", [("save", MEANT)])


@every_api
@streamed_or_not
class TestThinkingModel:
    @pytest.fixture
    def reply(self, http, says, route, stream):
        def run(output, **fields):
            says(output)
            return ask(http, route, stream, tools=tools_for(route, "save", SAVE), **THINKS | fields)

        return run

    def test_a_call_that_ends_unclosed_reasoning_is_made(self, reply):
        quoted, call = written(JSON, ("other", {})), written(JSON, ("save", {"a": "<|im_start|>"}))
        for reasoning in ["I should save it.", f"Not {quoted}, but:"]:
            got = reply(f"<think>{reasoning}\n{call}")
            assert (got.reasoning, got.loaded) == (reasoning, [("save", {"a": "<|im_start|>"})])

    def test_a_call_that_is_only_quoted_stays_reasoning(self, reply, ids):
        call = written(JSON, ("save", MEANT))
        assert reply(f"<think>{call} Or not.") == Reply(f"{call} Or not.")
        assert reply(f"<think>{call}</think>No.") == Reply(call, "No.")
        limit = len(ids(f"<think>{call}"))
        assert reply(f"<think>{call}", max_tokens=limit) == Reply(call, is_cut=True)

    def test_stop_strings_apply_to_the_answer(self, reply):
        output = "<think>I finish with END.<|im_start|></think>The answer. END More."
        assert reply(output, stop=[" END"]) == Reply(
            "I finish with END.<|im_start|>", "The answer."
        )
        assert reply(output, stop=["<|im_start|>"]).text == "The answer. END More."


@streamed_or_not
@pytest.mark.parametrize("key", ["input", "patch"])
def test_a_custom_tool_gets_its_text_and_goes_back_into_the_prompt(
    coder, says, prompt, stream, key
):
    patch = '*** Begin Patch\n+"é" \\n 1.10\n*** End Patch\n'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    tools = [{"type": "custom", "name": "apply_patch", "format": grammar}]
    past = [
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": patch},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done"},
    ]
    says(written(XML, ("apply_patch", {key: patch})))
    reply = ask(
        coder, RESPONSES, stream, tools=tools, input=[{"role": "user", "content": ""}, *past]
    )
    assert reply == Reply(calls=(("apply_patch", patch),))
    assert written(XML, ("apply_patch", {"input": patch})) in prompt()
    assert "start: hunk+" in prompt() and "<tool_response>\nDone\n" in prompt()
