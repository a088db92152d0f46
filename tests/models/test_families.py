"""Each family against transformers with PEFT. `make test-models` runs all, and writes the table."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.families import FAMILIES, changed
from tests.support.models import TOLERANCE
from tests.support.parity import ON_GPU, RUN_HERE, measure

ROOT = Path(__file__).parents[2]
# Qwen3.5 is in CI through test_hybrid_cache.py, and Gemma 4 through tests/kernels/test_in_vllm.py.
IN_CI = ("Phi-3, 4", "Qwen2-MoE")
NOT_RUN = "Not run"
# In bfloat16 a near tie picks other experts, which drowns an adapter on their weaker layers. So
# there each token goes to all four experts, and their routing is held in float32.
NOISY = ("Qwen3-Next", "Qwen3.5-MoE")


def write_row(name, cells):
    """Rows from other runs stay, since a CPU and a GPU each run their own families."""
    page = ROOT / "docs/models.md"
    head, rule, rest = page.read_text().partition("|---|---|---|---|---|\n")
    table, _, tail = rest.partition("\n\n")
    rows = dict(re.findall(r"\| (.*?) \| (.*) \|", table)) | {name: " | ".join(cells)}
    lines = (f"| {each} | {rows.get(each, f' | {NOT_RUN} | | ')} |\n" for each in FAMILIES)
    page.write_text(head + rule + "".join(lines) + "\n" + tail)


async def check(family, folder, **options):
    print(found := await measure(family, folder, **options))
    assert {kind: gap for kind, gap in found.gaps.items() if not gap < 1} == {}
    assert found.refused == sorted(family.refused)
    assert min(found.damaged) > 1
    assert found.warnings == []
    return found


@pytest.mark.parametrize("name", IN_CI)
async def test_a_family_in_the_table_is_exact(name, tmp_path):
    await check(FAMILIES[name], tmp_path)


@pytest.mark.long
@pytest.mark.skipif(not ON_GPU, reason="on a CPU, vLLM compiles no model that takes adapters")
@pytest.mark.parametrize("tuned", [True, False], ids=["our kernels", "those of other cards"])
async def test_a_compiled_model_has_our_head_and_embedding(tuned, tmp_path):
    found = await check(FAMILIES["Llama 2, 3"], tmp_path, compiled=True, tuned=tuned)
    assert {"lm_head", "model.embed_tokens"} <= found.gaps.keys()


@pytest.mark.long
@pytest.mark.skipif(ON_GPU, reason="needs float32")
@pytest.mark.parametrize("name", NOISY)
async def test_a_hybrid_without_its_linear_attention_routes_exactly(name, tmp_path):
    family = changed(FAMILIES[name], layer_types=["full_attention"] * 2)
    # vLLM's prefix cache would look for the recurrent state that this model lacks.
    uncached = {"enable_prefix_caching": False}
    await check(replace(family, needs_gpu=False), tmp_path, engine_args=uncached)


@pytest.mark.long
@pytest.mark.parametrize("name", RUN_HERE)
async def test_a_family_is_exact_or_refuses_by_name(name, tmp_path):
    family = changed(FAMILIES[name], num_experts_per_tok=4) if name in NOISY else FAMILIES[name]
    try:
        found = await check(family, tmp_path)
    except Exception:
        write_row(name, ["", "Failed", "", ""])
        raise
    worst = max(found.gaps.values())
    gap = f"{worst * TOLERANCE:.0e}"
    if ON_GPU or family.recurrent:
        gap = f"{2 * worst:.1f} times bfloat16's own" + (", on a GPU" if ON_GPU else "")
    refused = ", ".join(f"`{each}`" for each in found.refused)
    write_row(name, [f"`{found.architecture}`", gap, str(len(found.gaps) - 2), refused])
