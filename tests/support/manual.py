"""The examples in the README and docs/, which hold the names that users' programs rely on."""

import ast
import asyncio
import inspect
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# These need another service than the tests' shared one, so only their calls' signatures are held.
_ELSEWHERE = ("GRPOTrainer", "draft=", "kube://", '"image"', "client.reserve")


def python_examples(on_service):
    """By page and place."""
    return {
        f"{page}-{place}": code
        for page, text in sorted(PAGES.items())
        for place, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
        if on_service != any(each in code for each in _ELSEWHERE)
    }


def run_example(code, names):
    program = compile(code, "the example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(running := eval(program, names)):
        asyncio.run(running)
