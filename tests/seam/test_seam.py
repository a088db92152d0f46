"""What we take from vLLM is there, also in the code that only a GPU runs."""

import ast
from collections import defaultdict

import pytest

from tests.seam.moved import PINNED, files, full_name, moved, used
from tests.seam.release import FUNCTIONS, Release, parameters


@pytest.fixture(scope="module")
def pinned():
    return Release(PINNED)


def test_the_pinned_release_has_all_that_we_import(pinned):
    assert [name for name in used(pinned) if not pinned.find(name)] == []


def test_our_overrides_take_each_parameter_that_vllm_gives_by_name(pinned):
    by_name = defaultdict(set)
    for path in (each for own in ("v1", "lora") for each in (PINNED / "vllm" / own).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                by_name[node.func.attr] |= {each.arg for each in node.keywords}
    overrides, refused = list(_overrides(pinned)), []
    for name, ours, theirs in overrides:
        takes_more = ours[-1].startswith("**")
        for place, parameter in enumerate(theirs):
            own = ours[place] if place < len(ours) else "*"
            renamed = parameter not in ours and not (takes_more and own.startswith("*"))
            if renamed and parameter in by_name[name] and name != "__init__":
                refused.append(f"{name}({parameter}=)")
    assert {"build", "sample_tokens", "schedule"} <= {name for name, *_ in overrides}
    assert refused == []


def _overrides(release):
    for tree, imports in files():
        # The runner's base depends on the device.
        imports["_Stock"] = imports.get("GPUModelRunner", "")
        for kind in (each for each in tree.body if isinstance(each, ast.ClassDef)):
            for base in filter(None, (full_name(each, imports) for each in kind.bases)):
                for ours in (each for each in kind.body if isinstance(each, FUNCTIONS)):
                    theirs = release.find(f"{base}.{ours.name}")
                    if theirs and parameters(ours) and parameters(theirs.node):
                        yield ours.name, parameters(ours), parameters(theirs.node)


def test_no_object_is_given_another_class():
    stored = [
        node.attr
        for tree, _ in files()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]
    assert "sampler" in stored
    assert "__class__" not in stored


def test_the_list_for_an_upgrade_names_what_moved_and_what_we_use_alone(tmp_path):
    runner = """
from .base import Base
class Runner(Base):
    def __init__(self): self.{field} = self.{other} = 0
    def step(self, batch{more}): ...
"""
    trees = {
        "old/vllm": {
            "__init__": "from vllm.runner import Runner\ndef helper(): ...",
            "base": "class Base:\n    def load(self): ...",
            "runner": runner.format(field="slots", other="unused", more=""),
        },
        "new/vllm": {
            "__init__": "from vllm.runner import Runner",
            "base": "class Base: ...",
            "runner": runner.format(field="places", other="renamed", more=", plan"),
        },
        "ours": {
            "own": "from vllm import Runner, helper\n"
            "class Ours(Runner):\n    def step(self, batch): self.load(self.slots)"
        },
    }
    for folder, modules in trees.items():
        (tmp_path / folder).mkdir(parents=True)
        for name, text in modules.items():
            (tmp_path / folder / f"{name}.py").write_text(text)
    assert moved(Release(tmp_path / "old"), Release(tmp_path / "new"), tmp_path / "ours") == [
        "vllm.Runner.load is gone",
        "vllm.Runner.slots is gone",
        "vllm.Runner.step has other parameters: +plan",
        "vllm.helper is gone",
    ]
