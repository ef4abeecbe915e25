"""Fragments of harmony replies, and Jinja templates for the format."""

from moejax import ToolCall

NEXT_MESSAGE = "<|end|><|start|>assistant"
ANALYSIS_HEADER = "<|channel|>analysis<|message|>"
FINAL_HEADER = "<|channel|>final<|message|>"
WEATHER_CALLS = (ToolCall("weather", '{"city": "é"}'),)
WEATHER_CALL_BODY = '<|message|>{"city": "é"}<|call|>'
# It has the behavior of OpenAI's template, including the ways in which that differs from harmony.
STOCK_HARMONY_TEMPLATE = r"""
{{- "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n" }}
{{- "Knowledge cutoff: 2024-06\nCurrent date: " + strftime_now("%Y-%m-%d") }}
{{- "\n\nReasoning: " + reasoning_effort | default("medium") + "\n\n# Valid channels: " }}
{{- "analysis, commentary, final. Channel must be included for every message." }}
{{- "\nCalls to these tools must go to the commentary channel: 'functions'." if tools }}<|end|>
{%- if messages[0].role == "system" or tools %}<|start|>developer<|message|>
    {{- "# Instructions\n\n" + messages[0].content + "\n\n" if messages[0].role == "system" }}
    {{- "# Tools\n\n## functions\n\nnamespace functions {\n\n" if tools }}
    {%- for tool in (tools or []) | map(attribute="function") %}
        {{- "// " + tool.description + "\ntype " + tool.name + " = (_: {\n" }}
        {%- for name, schema in (tool.parameters or {}).get("properties", {}).items() %}
            {{- "// " ~ schema.description ~ "\n" ~ name ~ ": " ~ schema.type ~ "\n" }}
        {%- endfor %}}) => any;
    {%- endfor %}
    {{- "\n} // namespace functions" if tools }}<|end|>
{%- endif %}
{%- for message in messages %}
    {%- set is_target = loop.last and not add_generation_prompt %}
    {%- if message.thinking and (message.tool_calls or is_target) %}
        {{- raise_exception("content and thinking") if message.tool_calls and message.content }}
        {{- "<|start|>assistant<|channel|>analysis<|message|>" + message.thinking + "<|end|>" }}
    {%- endif %}
    {%- if message.tool_calls %}
        {%- set call = message.tool_calls[0].function %}
        {{- "<|start|>assistant to=functions." + call.name + "<|channel|>commentary json" }}
        {{- "<|message|>" + call.arguments | tojson + "<|call|>" }}
    {%- elif message.role == "assistant" %}
        {{- "<|start|>assistant<|channel|>final<|message|>" + message.content }}
        {{- "<|return|>" if is_target else "<|end|>" }}
    {%- elif message.role == "tool" %}
        {{- "<|start|>functions.lookup to=assistant<|channel|>commentary<|message|>" }}
        {{- message.content | tojson + "<|end|>" }}
    {%- elif message.role == "user" %}
        {{- "<|start|>user<|message|>" + message.content + "<|end|>" }}
    {%- endif %}
{%- endfor %}
{{- "<|start|>assistant" if add_generation_prompt }}"""
CUSTOM_HARMONY_TEMPLATE = STOCK_HARMONY_TEMPLATE.replace("ChatGPT", "Ledger")
