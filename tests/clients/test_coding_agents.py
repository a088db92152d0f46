"""Coding agents as their makers ship them. They get no network but loopback, and a new home."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

APART = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.parametrize("agent", ["codex", "codex_with_other_model", "claude", "opencode", "mini"])
def test_it_finishes_a_task_with_a_tool_call_as_one_row(agent, tmp_path):
    command = [*APART, sys.executable, "-m", "tests.clients.run_agent", agent, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
