"""Renders a checkpoint's chat template as Transformers does, in Jinja's sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from warpdecode.server.conversation import Chat, Json
from warpdecode.server.errors import ApiError, invalid

_EFFORTS = ("max", "xhigh", "high", "medium", "low", "minimal", "none", "off")
_DICT_ATTRIBUTES = frozenset(dir(dict))  # To Jinja, `a.items` is the method even beside such a key.


class ChatTemplate:
    def __init__(self, source: str, defaults: Json) -> None:
        """`defaults` are variables that a request may replace, such as `eos_token`."""
        self.source = source
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._template = environment.from_string(source)
        self._defaults = {"tools": None, "documents": None, **defaults}
        self._efforts: list[str] = []  # Until it is filled, `render` maps none.
        ask, late = {"role": "user", "content": "?"}, {"role": "system", "content": "LATE"}
        self._efforts = [e for e in _EFFORTS if self._try([ask], reasoning_effort=e)]
        self.shows_late_system = "LATE" in self._try([ask, late, ask])

    def render(self, chat: Chat, *, add_generation_prompt: bool = True) -> str:
        variables = self._defaults | chat.template_variables
        if chat.tools:
            variables["tools"] = [tool.definition for tool in chat.tools]
        if (effort := variables.get("reasoning_effort")) in _EFFORTS and self._efforts:
            variables["reasoning_effort"] = min(  # The nearest, and of two the higher.
                self._efforts, key=lambda taken: abs(_EFFORTS.index(taken) - _EFFORTS.index(effort))
            )
        try:
            return self._template.render(
                variables, messages=chat.messages, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program: bad input can make it raise anything.
            refusal = invalid("messages", f"the model's chat template refused them: {error}")
            raise refusal.logged_as("messages: the chat template refused them.") from None

    def _try(self, messages: list[Json], **variables: str) -> str:
        try:
            return self.render(Chat(messages, variables))
        except ApiError:
            return ""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with the same results. Its look-ups would be most of a long chat's time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) in (LoopContext, Namespace) and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if value is not None and not callable(value):  # The sandbox wraps `str.format`.
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is Macro and kwargs.keys() <= {"_loop_vars"}:  # Which Jinja would drop.
            return obj(context.eval_ctx, *args)
        return super().call(context, obj, *args, **kwargs)


class _GenerationTag(Extension):
    """Fine-tuned templates mark the assistant's turns for training. The mark prints nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
