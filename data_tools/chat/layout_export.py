"""Writes a named layout as a Jinja chat template, from the same table, for the exported model to carry."""

from collections.abc import Iterable
from string import Formatter

from data_tools.chat.conversation import FOLD_SYSTEM_JINJA, jinja_string
from data_tools.chat.layouts import CALL_CLOSING, CALL_OPENING, TOOLS_OPENING, Layout, Piece
from data_tools.chat.tokens import Tokens


def layout_template(layout: Layout, tokens: Tokens) -> str:
    def write(pieces: Iterable[Piece], text: str = "", name: str = '""') -> str:
        """`text` and `name` are Jinja expressions."""
        values = {"bos": jinja_string(tokens.bos), "eos": jinja_string(tokens.eos), "round": "state.round"}
        values |= {"text": f"({text} | trim)" if layout.strip else text, "name": name}
        terms = []
        for literal, key, _, _ in Formatter().parse("".join(piece.whole for piece in pieces)):
            terms += [jinja_string(literal), values[key] if key else '""']
        expression = " ~ ".join(term for term in terms if term != '""')
        return "{{- " + expression + " }}" if expression else ""

    has_tools = "tool" in layout.roles
    lines = [write(layout.start)]
    if layout.default_system:
        default = write(layout.roles["system"], jinja_string(layout.default_system))
        lines += ["{%- if messages[0].role != 'system' %}", default, "{%- endif %}"]
    if has_tools:
        tools = write(layout.roles["system"], f"{jinja_string(TOOLS_OPENING)} ~ tools | tojson(indent=4)")
        lines += ["{%- if tools %}", tools, "{%- endif %}"]

    lines += [
        "{%- set state = namespace(round=0) %}",
        "{%- for message in messages %}",
        "{%- if message.role == 'user' %}{% set state.round = state.round + 1 %}{% endif %}",
        "{%- if message.tool_calls %}",
    ]
    reply = layout.roles["assistant"]
    if has_tools:
        call = f"{jinja_string(CALL_OPENING)} ~ arguments ~ {jinja_string(CALL_CLOSING)}"
        lines += [
            "{%- if message.content %}" + write(reply, "message.content") + "{% endif %}",
            "{%- for call in message.tool_calls %}",
            "{%- set arguments %}{% for key, value in call.function.arguments | items %}"
            "{{ key ~ '=' ~ '%r' | format(value) ~ ('' if loop.last else ', ') }}{% endfor %}{% endset %}",
            write(reply, call, "call.function.name"),
            "{%- endfor %}",
        ]
    else:
        lines.append("{{- raise_exception('This chat format has no tool calls') }}")
    for role, pieces in layout.roles.items():
        lines += [f"{{%- elif message.role == '{role}' %}}", write(pieces, "message.content")]
    lines += [
        "{%- else %}",
        "{{- raise_exception('This chat format cannot place a message with the role ' ~ message.role) }}",
        "{%- endif %}",
        "{%- endfor %}",
        # The model is prompted with all that comes before the first label.
        "{%- if add_generation_prompt %}" + write([Piece(reply[0].before)]) + "{% endif %}",
    ]
    return ("" if "system" in layout.roles else FOLD_SYSTEM_JINJA) + "\n".join(filter(None, lines))
