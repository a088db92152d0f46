"""One chat in each of the three APIs, streamed or not. Messages are in OpenAI's chat form."""

import json

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "note": {"type": "string"}}}
TOOL = {"name": "look", "description": "Looks.", "parameters": SCHEMA}


def events(reply):
    lines = (line[6:] for line in reply.text.splitlines() if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def _message(reasoning, content, calls):
    functions = ({"id": key, "function": {"name": n, "arguments": a}} for key, n, a in calls)
    own = [each | {"type": "function"} for each in functions]
    return {"role": "assistant", "reasoning": reasoning, "content": content, "tool_calls": own}


def _calls(message):
    return [(e["id"], *e["function"].values()) for e in message.get("tool_calls") or ()]


async def chat(post, messages, stream):
    body = {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}
    reply = await post("/v1/chat/completions", body | {"stream": stream, "temperature": 0.001})
    if not stream:
        said = reply.json()["choices"][0]["message"]
        return _message(said["reasoning"], said["content"] or "", _calls(said))
    deltas = [event["choices"][0]["delta"] for event in events(reply)]
    texts = ("".join(e.get(name) or "" for e in deltas) for name in ("reasoning", "content"))
    return _message(*texts, _calls(deltas[-1]))


async def responses(post, messages, stream):
    items = []
    for each in messages:
        if each["role"] == "tool":
            output = {"call_id": each["tool_call_id"], "output": each["content"]}
            items.append({"type": "function_call_output"} | output)
            continue
        if each.get("reasoning"):
            items.append({"type": "reasoning", "content": [{"text": each["reasoning"]}]})
        items.append({"role": each["role"], "content": each["content"]})
        for key, name, arguments in _calls(each):
            call = {"call_id": key, "name": name, "arguments": arguments}
            items.append({"type": "function_call"} | call)
    body = {"input": items, "tools": [{"type": "function"} | TOOL], "max_output_tokens": 1}
    reply = await post("/v1/responses", body | {"stream": stream})
    output = (events(reply)[-1]["response"] if stream else reply.json())["output"]
    texts = (
        "".join(e["content"][0]["text"] for e in output if e["type"] == kind)
        for kind in ("reasoning", "message")
    )
    calls = [(e["call_id"], e["name"], e["arguments"]) for e in output if "call_id" in e]
    return _message(*texts, calls)


async def anthropic(post, messages, stream):
    turns = []
    for each in messages:
        role, blocks = each["role"], [{"type": "text", "text": each["content"]}]
        if role == "tool":
            result = {"tool_use_id": each["tool_call_id"], "content": each["content"]}
            role, blocks = "user", [{"type": "tool_result"} | result]
        if each.get("reasoning"):
            blocks.insert(0, {"type": "thinking", "thinking": each["reasoning"], "signature": ""})
        for key, name, arguments in _calls(each):
            blocks.append(
                {"type": "tool_use", "id": key, "name": name, "input": json.loads(arguments)}
            )
        turns.append({"role": role, "content": blocks})
    tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": SCHEMA}
    body = {"messages": turns, "tools": [tool], "max_tokens": 32_000, "stream": stream}
    reply = await post("/v1/messages", body)
    blocks = [] if stream else reply.json()["content"]
    for event in events(reply):
        match event:
            case {"content_block": block}:
                blocks.append(block)
            case {"delta": {"partial_json": text}}:
                blocks[-1]["input"] = json.loads(text)
            case {"delta": {"type": _} as delta}:
                blocks[-1][blocks[-1]["type"]] += delta[blocks[-1]["type"]]
    texts = ("".join(e.get(kind, "") for e in blocks) for kind in ("thinking", "text"))
    return _message(
        *texts, [(e["id"], e["name"], json.dumps(e["input"])) for e in blocks if "id" in e]
    )


DIALECTS = [chat, responses, anthropic]


def poster(http, key, **headers):
    async def post(path, body):
        given = {"authorization": f"Bearer {key}"} | headers
        reply = await http.post(path, json={"model": "claude-haiku-4-5"} | body, headers=given)
        assert reply.is_success, reply.text
        return reply

    return post
