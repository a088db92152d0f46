"""A real agent in an episode: python -m tests.clients.run_agent NAME DIR

The scripted engine has it run one command, and then ends.
"""

import asyncio
import fcntl
import json
import os
import socket
import struct
import sys
from pathlib import Path

import uvicorn

import rollserve
from rollserve.api.rest import create_app
from tests.support.talking import assert_rows_exact, call_text, qwen_tokenizer, talking

AGENTS = Path(__file__).parents[2] / ".venv/clients/agents"
BIN = AGENTS / "node_modules/.bin"
TASK, COMMAND, OUTPUT = "Make the file.", "echo made-$((6 * 7)) | tee proof", "made-42"
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def codex(episode):
    provider = {
        "name": "own",
        "base_url": episode.env["OPENAI_BASE_URL"],
        "env_key": "OPENAI_API_KEY",
    }
    settings = {f"model_providers.own.{key}": f'"{value}"' for key, value in provider.items()}
    settings |= {"model_provider": "own", "check_for_update_on_startup": "false"}
    settings |= {"analytics.enabled": "false"}
    flags = [each for key, value in settings.items() for each in ("-c", f"{key}={value}")]
    return [
        BIN / "codex",
        "exec",
        *flags,
        "--skip-git-repo-check",
        "-s",
        "danger-full-access",
        TASK,
    ], {}


def codex_with_other_model(episode):
    """It then has plain tools, in place of one that runs JavaScript."""
    command, variables = codex(episode)
    return [*command, "-m", "any"], variables


def claude(_):
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
    return [BIN / "claude", "-p", TASK, "--allowedTools", "Bash"], quiet


def opencode(episode):
    options = {"baseURL": episode.env["OPENAI_BASE_URL"], "apiKey": episode.key}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"any": {}}}
    config = {"provider": {"own": provider}, "model": "own/any", "autoupdate": False}
    quiet = dict.fromkeys(
        ["OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_DEFAULT_PLUGINS"], "1"
    )
    return [BIN / "opencode", "run", TASK], quiet | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}


def mini(_):
    quiet = {"MSWEA_CONFIGURED": "1", "MSWEA_COST_TRACKING": "ignore_errors"}
    command = [AGENTS / "bin/mini", "-m", "openai/any", "-t", TASK, "--yolo", "--exit-immediately"]
    return command, quiet | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}


CALLS = {
    codex: call_text("exec", input=f"text(await tools.exec_command({{cmd: {COMMAND!r}}}))"),
    codex_with_other_model: call_text("exec_command", cmd=COMMAND),
    claude: call_text("Bash", command=COMMAND),
    opencode: call_text("bash", command=COMMAND, description="Makes it."),
    mini: call_text("bash", command=COMMAND),
}
ENDINGS = {mini: call_text("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")}


async def main(agent, folder):
    def say(prompt, _):
        is_side_call = "<tools>" not in prompt
        said = ENDINGS.get(agent, "Done.") if OUTPUT in prompt or is_side_call else CALLS[agent]
        return f"Let me see.\n</think>\n\n{said}"

    refused, listener = [], socket.create_server(("127.0.0.1", 0))
    async with talking(folder / "store", say) as (fleet, door):
        app = create_app(door.service)

        @app.middleware("http")
        async def note_refusals(request, go_on):
            if (reply := await go_on(request)).status_code not in (200, 404):
                refused.append((request.url.path, reply.status_code))
            return reply

        server = uvicorn.Server(uvicorn.Config(app, lifespan="off"))
        serving = asyncio.create_task(server.serve([listener]))
        await fleet.publish(1)
        client = rollserve.AsyncClient(f"http://127.0.0.1:{listener.getsockname()[1]}", api_key="")
        async with client, client.episode(policy="p") as episode:
            command, variables = agent(episode)
            (home := folder / "home").mkdir()
            variables |= episode.env | {"HOME": str(home), "PATH": os.environ["PATH"]}
            running = await asyncio.create_subprocess_exec(
                *command, cwd=home, env=variables, stdin=asyncio.subprocess.DEVNULL
            )
            assert await running.wait() == 0, refused
        server.should_exit = True
        await serving
    assert (refused, (home / "proof").read_text()) == ([], OUTPUT + "\n")
    decode = qwen_tokenizer().decode
    (row,) = (each for each in episode.trajectories if "<tools>" in decode(each.token_ids))
    (last,) = (each for each in episode.turns if each.continues)
    assert OUTPUT in decode(last.token_ids)
    assert_rows_exact([row], fleet.marks)
    print(
        f"{last.kept} ids of the second prompt are the first turn's, and {len(last.token_ids)} new"
    )


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "it needs a network of its own"
    fcntl.ioctl(socket.socket(), SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", UP))
    asyncio.run(main(globals()[sys.argv[1]], Path(sys.argv[2])))
