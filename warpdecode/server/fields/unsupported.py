"""Refuses, by name, each field that would change a reply and that its route does not honour."""

from typing import Any

from warpdecode.server.body import FieldsT, validate
from warpdecode.server.conversation import Json
from warpdecode.server.errors import invalid

# For each field, the values besides null that ask for nothing. A route that declares it honours it.
_FIELDS: dict[str, list[Any]] = {
    # Ours, on the routes that lack them.
    "add_generation_prompt": [True],
    "best_of": [1],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "echo": [False],
    "enable_thinking": [],
    "instructions": [""],
    "logprobs": [False],
    "n": [1],
    "output_config": [{}],
    "output_format": [],
    "parallel_tool_calls": [True],
    "return_token_ids": [False],
    "suffix": [""],
    "system": ["", []],
    "text": [{}, {"format": {"type": "text"}}],
    "thinking": [],
    "thinking_token_budget": [-1],
    "tool_choice": ["auto", "none"],
    "tools": [[]],
    "top_logprobs": [0],
    # OpenAI's and Anthropic's.
    "audio": [],
    "background": [False],
    "container": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "mcp_servers": [[]],
    "modalities": [["text"]],
    "previous_response_id": [],
    "truncation": ["disabled"],
    "web_search_options": [],
    # vLLM's.
    "allowed_token_ids": [],
    "bad_words": [[]],
    "chat_template": [],
    "documents": [[]],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logits_processors": [[]],
    "logprob_token_ids": [[]],
    "prompt_embeds": [],
    "prompt_logprobs": [],
    "repetition_detection": [],
    "return_tokens_as_token_ids": [False],
    "structural_tag": [],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "vllm_xargs": [{}],
    # SGLang's.
    "custom_logit_processor": [],
    "custom_params": [{}],
    "input_ids": [],
    "lora_path": [],
    "no_stop_trim": [False],
    "separate_reasoning": [True],
    "stop_regex": ["", []],
    # Those of llama.cpp, Ollama and Transformers.
    "do_sample": [True],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "lora": [[]],
    "max_new_tokens": [],
    "min_new_tokens": [0],
    "mirostat": [0],
    "n_predict": [-1],
    "no_repeat_ngram_size": [0],
    "reasoning_format": ["auto", "deepseek"],
    "repeat_penalty": [1],
    "tfs_z": [1],
    "think": [],
    "top_a": [0],
    "top_n_sigma": [-1, 0],
    "typical_p": [1],
    "xtc_probability": [0],
}


def validate_supported(body: type[FieldsT], payload: Json) -> FieldsT:
    for name, harmless in _FIELDS.items():
        if name not in body.model_fields and payload.get(name) not in (None, *harmless):
            raise invalid(name, "this route does not support it; leave it out.")
    return validate(body, payload)
