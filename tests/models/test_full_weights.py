"""A push that changes every tensor, on each family. vLLM reloads each in a way of its own."""

import pytest
from safetensors.torch import load_file

from rollserve.client.weights import open_weights
from rollserve.weights.full_weights import describe, plan
from rollserve.weights.tensors import TensorFile
from tests.support.families import FAMILIES, save_family
from tests.support.models import VOCAB, make_tokenizer
from tests.support.parity import ON_GPU, PROMPT, RUN_HERE, gap, small_engine, train_all

# Its experts go around vLLM's loaders. A CPU runs it in bfloat16 only.
IN_CI = "gpt-oss"
OTHERS = [pytest.param(name, marks=pytest.mark.long) for name in RUN_HERE if name != IN_CI]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_tensor_in_memory_finds_its_place_in_the_checkpoint(name, tmp_path):
    model = save_family(FAMILIES[name], tmp_path)
    saved = load_file(path := tmp_path / "model.safetensors")
    specs = TensorFile([path.read_bytes()]).specs.values()
    tensors = describe(specs, [VOCAB], getattr(model.config, "tie_word_embeddings", False))
    file = TensorFile([data := b"".join(open_weights(model, None, None).parts(2**30))])
    found = plan(file.specs.values(), tensors)
    for key, wanted in saved.items():
        spec, within, transposed = found[key]
        wanted = (wanted.mT if transposed else wanted).numpy().tobytes()
        assert data.startswith(wanted, file.offsets[spec.name] + within), key


@pytest.mark.parametrize("name", [IN_CI, *OTHERS])
async def test_a_family_takes_full_weights(name, tmp_path):
    base = save_family(family := FAMILIES[name], tmp_path / "base")
    trained = train_all(base, tmp_path / "push")
    async with small_engine(family, tmp_path / "base", ON_GPU, full_weights=True) as bare:
        await bare.engine.replace(tmp_path / "push")
        found, control = await gap(bare, trained, None, base), await gap(bare, base, None, base)
    print(name, found, control)
    assert found < 1 < control


@pytest.mark.long
@pytest.mark.skipif(not ON_GPU, reason="fp8 and CUDA graphs need a GPU")
async def test_latent_attention_in_fp8_is_as_on_a_fresh_engine(tmp_path):
    base = save_family(family := FAMILIES["DeepSeek-V3"], tmp_path / "base")
    train_all(base, tmp_path / "push").save_pretrained(tmp_path / "trained")
    make_tokenizer().save_pretrained(tmp_path / "trained")
    options, drawn = {"engine_args": {"quantization": "fp8"}, "full_weights": True}, []
    for name in ("base", "trained"):
        async with small_engine(family, tmp_path / name, True, self_check=False, **options) as bare:
            if name == "base":
                await bare.engine.replace(tmp_path / "push")
            drawn.append(list((await bare.sample(PROMPT, seed=0, max_tokens=24)).logprobs))
    assert drawn[0] == drawn[1]
