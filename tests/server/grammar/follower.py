"""Follows the grammars that the server writes, with the engine's own masks."""

import random
import time
from dataclasses import replace

import numpy as np

from support.harness import ScriptedEngine, within
from tests.server.calls import CHAT_TOOLS
from warpdecode.engine.masks.grammar import Grammars
from warpdecode.engine.plan import Sequence
from warpdecode.protocol import Request
from warpdecode.server.api import chat
from warpdecode.server.body import validate
from warpdecode.server.conversation import ReplyFormat, Thinking
from warpdecode.server.fields.constraints import ConstraintFields
from warpdecode.server.grammar.reply import reply_grammar

ASK = [{"role": "user", "content": "Hi"}]
FORCED = {"tools": CHAT_TOOLS, "tool_choice": "required"}


def forced(schema, **fields):
    return FORCED | {"tools": [{"function": {"name": "f", "parameters": schema, **fields}}]}


def keys(count, **keywords):
    return {
        "type": "object",
        "properties": {f"k{i}": {"type": "integer"} for i in range(count)},
    } | keywords


class Follower:
    def __init__(self, model, folder, vocab_size):
        self.model = model
        self.info = replace(ScriptedEngine().info, max_model_len=2**17, vocab_size=vocab_size)
        self.grammars = Grammars(folder / "tokenizer.json", vocab_size)

    def start(self, fields, api=chat, **changes):
        body = {"messages": ASK, "input": ASK} | fields
        self.job, _ = api.accept(body, within(replace(self.model, **changes), self.info))
        self._follow(self.job.requests[0])

    def constrain(self, fields, thinking=Thinking.NEVER):
        constraint = validate(ConstraintFields, fields).constraint(None)
        grammar = reply_grammar(ReplyFormat(thinking), constraint, self.model.tokenizer)
        self._follow(Request("a", [0], 1, stop_ids=frozenset(self.model.end_ids), grammar=grammar))

    def _follow(self, request):
        self.grammars.add(request)
        self.grammars.start_compiled((started := []).append, 60)
        [self.request] = started

    def allowed(self):
        [mask] = self.grammars.masks(self.request, (), time.monotonic() + 60)  # Never late.
        bits = np.frombuffer(mask, np.uint8)
        return np.flatnonzero(np.unpackbits(bits, bitorder="little"))

    def take(self, token):
        self.grammars.advance(Sequence(self.request, [], 0), [token])

    def accepts(self, text, fields, api=chat, **changes):
        self.start(fields, api, **changes)
        return self.takes(text)

    def fits(self, text, fields, thinking=Thinking.NEVER):
        self.constrain(fields, thinking)
        return self.takes(text)

    def walk(self, seed, num_tokens):
        """The text of random tokens, and whether it is whole."""
        rng, ids = random.Random(seed), []
        while len(ids) < num_tokens:
            if (token := int(rng.choice(self.allowed()))) in self.request.stop_ids:
                break
            self.take(token)
            ids.append(token)
        return self.model.tokenizer.decode(ids), len(ids) < num_tokens

    def takes(self, text):
        ids = self.model.tokenizer.encode(text, add_special_tokens=False)
        for token in [*ids, max(self.request.stop_ids)]:
            if token not in self.allowed():
                return False
            self.take(token)
        return True
