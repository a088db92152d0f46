"""A tool-using agent whose episode comes back as one exact sequence, ready for a trainer.

rollserve serve --model Qwen/Qwen2.5-1.5B-Instruct --tool-call-parser hermes
python examples/agent.py
"""

import json
from typing import Any

import rollserve

MAX_TURNS = 4
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "multiply",
            "description": "Multiplies two integers.",
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
                "required": ["a", "b"],
            },
        },
    }
]


def run_tool(call: dict[str, Any]) -> dict[str, Any]:
    """A model in training makes bad calls, and learns from being told."""
    match call["function"]["name"], json.loads(call["function"]["arguments"]):
        case "multiply", {"a": int(a), "b": int(b)}:
            result = str(a * b)
        case _:
            result = "Error: the only tool is multiply, with the integers a and b."
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


def run_episode(client: rollserve.Client, question: str, **options: Any) -> rollserve.Conversation:
    talk = rollserve.Conversation(client, tools=TOOLS, max_tokens=256, **options)
    message = talk.reply(question)
    while message.get("tool_calls") and len(talk.samples) < MAX_TURNS:
        message = talk.reply(*map(run_tool, message["tool_calls"]))
    return talk


def main() -> None:
    with rollserve.Client() as client:
        talk = run_episode(client, "What is 1234 times 5678?")
    for message in talk.messages:
        print(f"{message['role']}: {message.get('tool_calls') or message['content']}")
    reward = str(1234 * 5678) in (talk.messages[-1]["content"] or "").replace(",", "")
    trajectory = talk.trajectory
    print(
        f"Reward {reward:d}. The model generated {sum(trajectory.loss_mask)} of "
        f"{len(trajectory.token_ids)} tokens, with a logprob of {sum(trajectory.logprobs):.2f}."
    )


if __name__ == "__main__":
    main()
