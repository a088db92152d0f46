"""gpt-oss's message format. vLLM's parsers for it only raise, and leave the work to its server.

openai-harmony downloads its vocabulary, which a replica without the internet cannot.
"""

import re
import uuid
from typing import Any

from rollserve.core.jobs import Format

PARSERS = {"GptOssReasoningParser", "GptOssToolParser"}
FORMAT = Format(
    bare=None,
    opens="<|channel|>analysis<|message|>",
    closes="<|end|><|start|>assistant<|channel|>final<|message|>",
    calls=("<|",),
    needs_special_tokens=True,
)

_MESSAGE = re.compile(r"(.*?)(?:<\|message\|>(.*?))?(?:<\|(?:end|call|return)\|>|\Z)", re.DOTALL)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


def read_message(text: str, takes_calls: bool) -> dict[str, Any]:
    """`text` has its special tokens."""
    if "<|" not in text:
        return {"role": "assistant", "content": text}
    reasoning: list[str] = []
    content: list[str] = []
    calls = []
    for header, body in _MESSAGE.findall(text):
        if takes_calls and (recipient := _RECIPIENT.search(header)):
            function = {"name": recipient[1], "arguments": body}
            call_id = f"chatcmpl-tool-{uuid.uuid4().hex}"
            calls.append({"id": call_id, "type": "function", "function": function})
        elif body:
            (reasoning if "<|channel|>analysis" in header else content).append(body)
    message = {"role": "assistant", "content": "\n".join(content) or None}
    return message | {
        "reasoning": "\n".join(reasoning) or None,
        **({"tool_calls": calls} if calls else {}),
    }
