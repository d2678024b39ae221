"""Our own chat templates, which write every role, tool, call and piece of reasoning."""

import json

FIRST_DEFAULT_MARK = r"""{{ message['role'] | capitalize + ':\n' + message['content'] }}"""
"""A piece of version 0.1.0's default, which wrote neither tools nor calls."""

# Tools, calls and reasoning have the tags that Hermes and Qwen use, which llama.cpp and vLLM parse.
_TURNS = r"""
{%- macro tool_list() %}
    {{- '<tools>\n' }}
    {%- for tool in tools %}{{ (tool.function or tool) | tojson + '\n' }}{% endfor %}
    {{- '</tools>' }}
{%- endmacro %}
{{- start }}
{%- if tools and messages[0].role != 'system' %}{{ header('system') + tool_list() + end_of_turn + '\n' }}{% endif %}
{%- for message in messages %}
    {{- header(message.role + (' (' + message.name + ')' if message.name and message.role == 'user' else '')) }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- if tools and loop.first and message.role == 'system' %}{{ '\n\n' + tool_list() }}{% endif %}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- (end_of_answer if message.role == 'assistant' else end_of_turn) + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""


def default(start: str, closing: str) -> str:
    """Plain words for headers, because a trained model has no embeddings for new tokens."""
    return _template("role[0] | upper + role[1:] + ':'", start=start, end_of_turn="", end_of_answer=closing)


def chatml(start: str) -> str:
    return _template("'<|im_start|>' + role", start=start, end_of_turn="<|im_end|>", end_of_answer="<|im_end|>")


def _template(header: str, **texts: str) -> str:
    lines = [f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} %}}" for name, text in texts.items()]
    lines.append("{%- macro header(role) %}{{ " + header + r" + '\n' }}{% endmacro %}")
    return "\n".join(lines) + _TURNS
