"""Names each class, method and field of vLLM that we use and that another release has moved.

    python -m tests.seam.moved FOLDER

FOLDER holds that release's unpacked wheel. This sees names and parameters, and not what code does.
"""

import ast
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.seam.release import FUNCTIONS, Release, imported, parameters

SOURCE = Path(__file__).parents[2] / "service" / "rollserve" / "engine"
PINNED = Path(find_spec("vllm").origin).parents[1]
# vLLM hands us objects of these classes, which our source therefore never imports.
HANDED = {
    "config": "CacheConfig CompilationConfig LoRAConfig ModelConfig ParallelConfig SchedulerConfig",
    "lora.lora_model": "LoRAModel",
    "lora.lora_weights": "LoRALayerWeights PackedLoRALayerWeights",
    "model_executor.layers.attention": "Attention",
    "v1.attention.backend": "CommonAttentionMetadata",
    "v1.attention.backends.flash_attn": "FlashAttentionMetadata",
    "v1.core.block_pool": "BlockPool",
    "v1.core.kv_cache_manager": "KVCacheBlocks KVCacheManager",
    "v1.core.sched.output": "CachedRequestData NewRequestData",
    "v1.engine": "EngineCoreOutput EngineCoreOutputs EngineCoreRequest",
    "v1.engine.core_client": "AsyncMPClient",
    "v1.engine.output_processor": "OutputProcessor RequestState",
    "v1.kv_cache_interface": "KVCacheConfig KVCacheGroupSpec KVCacheSpec",
    "v1.metrics.stats": "SchedulerStats",
    "v1.request": "Request",
    "v1.worker.gpu.block_table": "BlockTables",
    "v1.worker.gpu.cudagraph_utils": "BatchExecutionDescriptor ModelCudaGraphManager",
    "v1.worker.gpu.input_batch": "InputBatch",
    "v1.worker.gpu.lora_utils": "LoraState",
    "v1.worker.gpu.model_states.default": "DefaultModelState",
    "v1.worker.gpu.model_states.mamba_hybrid": "MambaHybridModelState",
    "v1.worker.gpu.sample.penalties": "PenaltiesState",
    "v1.worker.gpu.sample.states": "SamplingStates",
    "v1.worker.gpu.states": "RequestState",
    "v1.worker.utils": "AttentionGroup",
}


def files(source=SOURCE):
    """Each of our files' syntax tree, with the full names that its imports from vLLM stand for."""
    for path in sorted(source.rglob("*.py")):
        tree = ast.parse(path.read_bytes())
        names = {own: full for node in ast.walk(tree) for own, full in imported(node).items()}
        yield tree, {own: full for own, full in names.items() if full.split(".")[0] == "vllm"}


def full_name(node, imports):
    first, dot, rest = ast.unparse(node).partition(".")
    plain = first in imports and all(map(str.isidentifier, rest.split(".") if dot else ()))
    return imports[first] + dot + rest if plain else None


def used(release, source=SOURCE):
    """The full names of all that we import, and of each member whose name we use."""
    names = {f"vllm.{module}.{each}" for module, own in HANDED.items() for each in own.split()}
    words = {"__init__"}
    for tree, imports in files(source):
        names |= set(imports.values())
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and (name := full_name(node, imports)):
                names |= {name} if release.find(name) else set()
            words |= _words(node)
    for name in list(names):
        if (found := release.find(name)) and isinstance(found.node, ast.ClassDef):
            names |= {f"{name}.{each}" for each in release.members(found).keys() & words}
    return sorted(names)


def moved(old, new, source=SOURCE):
    """One line for each. A member is named once, however many classes inherit it."""
    lines, gone = {}, []
    for name in used(old, source):
        before, after = old.find(name), new.find(name)
        if not before or name.startswith(tuple(gone)):
            continue
        if not after:
            gone.append(f"{name}.")
            lines.setdefault(before, f"{name} is gone")
        elif (had := parameters(before.node)) != (has := parameters(after.node)):
            lines.setdefault(before, f"{name} {_difference(had, has)}")
    return list(lines.values())


def _words(node):
    match node:
        case ast.Attribute(attr=word) | ast.keyword(arg=word) | ast.Constant(value=str(word)):
            return {word}
    return {node.name} if isinstance(node, FUNCTIONS) else set()


def _difference(had, has):
    if had is None or has is None:
        return "is now a field" if has is None else "is now a function"
    changes = [f"-{each}" for each in had if each not in has]
    changes += [f"+{each}" for each in has if each not in had]
    return f"has other parameters: {' '.join(changes) or 'their order'}"


if __name__ == "__main__":
    found = moved(Release(PINNED), Release(Path(sys.argv[1])))
    print(*found, f"{len(found)} of the names that we use have moved", sep="\n")
