"""The request fields that switch reasoning or bound it, which clients spell in many ways."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field

from warpdecode.server.body import Fields
from warpdecode.server.conversation import Chat, Json, Tool, ToolChoice
from warpdecode.server.errors import invalid

# Transformers takes these beside a template's variables, and acts on them itself.
_RESERVED_VARIABLES = frozenset(
    {"add_generation_prompt", "chat_template", "continue_final_message", "messages", "tools"}
)
_Budget = Annotated[int, Field(ge=-1)]  # To vLLM and llama.cpp, -1 means no limit.
_BUDGET_NAMES = AliasChoices(
    "thinking_token_budget", "thinking_budget", "thinking_budget_tokens", "reasoning_budget"
)


class _Thinking(Fields):
    """Anthropic's, which LiteLLM sends through chat too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: _Budget = -1


class _Reasoning(Fields):
    """That of Responses, with OpenRouter's additions."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: _Budget = -1
    exclude: Literal[False] = False


class ThinkingFields(Fields):
    thinks_by_default: ClassVar[bool] = True

    chat_template_kwargs: Json = Field({})
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    thinking: _Thinking | None = None
    reasoning: _Reasoning = _Reasoning()
    reasoning_effort: str | None = None
    thinking_token_budget: _Budget = Field(-1, validation_alias=_BUDGET_NAMES)

    def chat_of(
        self, messages: list[Json], tools: list[Tool], choice: ToolChoice, *, is_prefilled: bool
    ) -> Chat:
        """With `is_prefilled`, the last message is the start of the reply."""
        if is_prefilled and not (messages[-1]["content"] or "reasoning_content" in messages[-1]):
            if len(messages) == 1:
                raise invalid("messages", "must hold more than an empty start of the reply.")
            messages, is_prefilled = messages[:-1], False
        variables = self.template_variables()
        # A budget of 0 also stops a model whose template has no switch.
        budget = 0 if self._switch() is False else self._budget()
        return Chat(messages, variables, tools, choice, is_prefilled, budget)

    def template_variables(self) -> Json:
        given = self.chat_template_kwargs
        if reserved := _RESERVED_VARIABLES & given.keys():
            raise invalid(f"chat_template_kwargs.{min(reserved)}", "a request cannot set it.")
        switch = self._switch()
        settings = {
            "enable_thinking": switch if self.thinks_by_default else bool(switch),
            "preserve_thinking": self._flag("preserve_thinking"),
            "reasoning_effort": self._effort(),
        }
        others = {name: value for name, value in given.items() if name not in settings}
        return others | {name: value for name, value in settings.items() if value is not None}

    def _flag(self, name: str) -> bool | None:
        """The template's variable, or else the field of the same name."""
        variable = self.chat_template_kwargs.get(name)
        if not isinstance(variable, bool | None):  # A template would take "false" for true.
            raise invalid(f"chat_template_kwargs.{name}", "must be true or false.")
        return getattr(self, name) if variable is None else variable

    def _effort(self) -> str | None:
        variable = self.chat_template_kwargs.get("reasoning_effort")
        return variable or self.reasoning_effort or self.reasoning.effort

    def _budget(self) -> int | None:
        budgets = [self.thinking_token_budget, self.reasoning.max_tokens]
        budgets += [self.thinking.budget_tokens] if self.thinking else []
        return min((budget for budget in budgets if budget >= 0), default=None)

    def _switch(self) -> bool | None:
        """What the request says. Of several fields, the one closest to the template wins."""
        effort = self._effort()
        switches = (
            self._flag("enable_thinking"),
            self.thinking.type != "disabled" if self.thinking and self.thinking.type else None,
            self.reasoning.enabled,
            effort not in ("none", "off") if effort else None,
            True if self._budget() else None,
        )
        return next((switch for switch in switches if switch is not None), None)
