"""A tiny random model, adapters for it, and the reference: transformers with PEFT in float32."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCAB = 448
CONTEXT = 1024
EOS = 0
SECOND_EOS = 2
TOLERANCE = 1e-3

_CORPUS = (
    "The quick brown fox jumps over the lazy dog, and then the dog sleeps in the warm sun. "
    "Reinforcement learning samples rollouts from a policy; rewards weigh their gradients. "
    "Numbers such as 12, 345 and 6789 stand beside words like naïve, café and 日本語. "
    "Pack my box with five dozen liquor jugs while quartz judges vow to watch every sphinx. "
    "A trainer pushes weights, replicas load versions, tokens come back with exact logprobs."
)
_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ (tool.function or tool).name }}]{% endfor %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    # Like those of reasoning models, it rewrites history.
    "{{ message.content.split('</think>')[-1] | trim }}"
    "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{{ hint }}{% endif %}"
)


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 2,
        special_tokens=["<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    assert tokenizer.get_vocab_size() == VOCAB
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|eos|>", chat_template=_TEMPLATE
    )


def save_model(folder, seed):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.08,
        bos_token_id=None,
        eos_token_id=EOS,
    )
    model = LlamaForCausalLM(config).eval()
    # The service must ignore all of this but the end-of-sequence ids.
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.3, top_k=3, max_new_tokens=2, eos_token_id=[EOS, SECOND_EOS]
    )
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model


def with_adapter(base, seed, std=0.05, **options):
    """A copy of the model with a random adapter that moves logprobs far beyond the tolerance."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | options)
    model = get_peft_model(copy.deepcopy(base), config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                parameter.normal_(std=std)
    return model


@torch.no_grad()
def logits_for(model, prompt, tokens):
    """The logits that each of `tokens` was drawn from."""
    return model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]


def pick(logits, tokens):
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


def gap(model, group, temperature=1.0):
    """The largest difference between a group's logprobs and the reference's."""
    gaps = []
    for sample in group.samples:
        logits = logits_for(model, group.prompt_token_ids, sample.token_ids) / temperature
        gaps.append((pick(logits, sample.token_ids) - torch.tensor(sample.logprobs)).abs().max())
    return max(gaps).item()


def assert_exact(model, groups, version):
    assert groups
    for group in groups:
        assert group.error is None
        assert gap(model, group) < TOLERANCE
        for sample in group.samples:
            spans = [(span.version, span.start, span.end) for span in sample.versions]
            assert spans == [(version, 0, len(sample.token_ids))]


def assert_exact_by_span(models, group):
    """Each span matches the model of its version, which also computes all that went before."""
    for sample in group.samples:
        assert [span.start for span in sample.versions] == [
            0,
            *(s.end for s in sample.versions[:-1]),
        ]
        assert sample.versions[-1].end == len(sample.token_ids)
        for span in sample.versions:
            logits = logits_for(models[span.version], group.prompt_token_ids, sample.token_ids)
            gaps = pick(logits, sample.token_ids) - torch.tensor(sample.logprobs)
            assert gaps[span.start : span.end].abs().max() < TOLERANCE


def assert_row_exact(models, row):
    """Each token of a trajectory matches the model of its version."""
    for version in {*row.versions} - {None}:
        wanted = pick(
            logits_for(models[version], row.token_ids[:1], row.token_ids[1:]), row.token_ids[1:]
        )
        own = torch.tensor([each == version for each in row.versions[1:]])
        assert (wanted - torch.tensor(row.logprobs[1:]))[own].abs().max() < TOLERANCE


def assert_matches(model, prompt, tokens, logprobs):
    assert len(tokens) == len(logprobs) > 0
    reference = pick(logits_for(model, prompt, tokens), tokens)
    assert (reference - torch.tensor(logprobs)).abs().max() < TOLERANCE


def assert_scored(model, ids, logprobs, temperature=1.0):
    wanted = pick(logits_for(model, ids[:1], ids[1:]) / temperature, ids[1:])
    assert logprobs[0] is None
    assert torch.allclose(torch.tensor(logprobs[1:]), wanted, atol=TOLERANCE, rtol=0)
