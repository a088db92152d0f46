"""What the manual names is there. tests/integration/fleet runs the examples that it can."""

import re
import shlex
from unittest import mock

import pytest

import rollserve
from rollserve.api.rest import create_app
from rollserve.cli.main import app
from tests.support.in_process import cluster
from tests.support.manual import PAGES, python_examples, run_example

TEXT = "\n".join(PAGES.values())
EXAMPLES = python_examples(on_service=False)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_calls_the_sdk_as_it_is(example):
    sdk, trainer = mock.Mock(Client=mock.create_autospec(rollserve.Client)), mock.Mock()
    client = mock.create_autospec(rollserve.Client, instance=True)
    given = "model", "state_dict", "eagle3_state_dict", "picture", "ids", "rewards", "prompts"
    names = {"rollserve": sdk, "client": client, "GRPOTrainer": trainer}
    run_example(EXAMPLES[example], names | dict.fromkeys(given))
    assert client.mock_calls or sdk.Client.called or trainer.called


def test_each_command_parses():
    blocks = "\n".join(re.findall(r"```\w*\n(.*?)```", TEXT, re.DOTALL)).replace("\\\n", " ")
    commands = re.findall(r"(?:^|\$\()rollserve ([^\n|)>]*)", blocks, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        app.parse_args(shlex.split(command, comments=True), exit_on_error=False)


def test_the_sdk_has_each_name():
    own = set(re.findall(r"\brollserve\.([A-Z]\w+|\w+(?=\())", TEXT))
    calls = set(re.findall(r"\bclient\.(\w+)[(`]", TEXT))
    assert "pack" in own
    assert "push" in calls
    assert own - set(dir(rollserve)) == set()
    for kind in (rollserve.Client, rollserve.AsyncClient):
        assert calls - set(dir(kind)) == set()


async def test_the_service_has_each_route(tmp_path):
    def plain(path):
        return re.sub(r"\{.*?\}", "{}", path)

    async with cluster(tmp_path) as (_, door):
        paths = create_app(door.service).openapi()["paths"]
    served = {(method.upper(), plain(path)) for path, own in paths.items() for method in own}
    shown = re.findall(r"`(GET|POST|PUT|DELETE) (/[^`?]*)", TEXT)
    assert len(shown) > 20
    assert {(method, plain(path)) for method, path in shown} - served == set()
