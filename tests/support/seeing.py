"""Tiny models that see images, with their processors, and the reference for them."""

import numpy as np
import PIL.Image
import torch
import transformers

from tests.support.families import FAMILIES, Family, save_family
from tests.support.models import TOLERANCE, VOCAB, make_tokenizer, pick

_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_QWEN = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_GEMMA = ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]
_GEMMA_4 = {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>", "video": "<|video|>"}
_GEMMA_4 |= {"boa": "<|audio>", "audio": "<|audio|>", "eoa": "<audio|>"}


def picture(seed, width=96, height=64):
    pixels = np.random.default_rng(seed).integers(256, size=(height // 8, width // 8, 3))
    return PIL.Image.fromarray(pixels.astype(np.uint8)).resize((width, height))


def save_seeing(name, folder):
    """Gives the model and its processor. A name with a slash is a real model's."""
    if "/" in name:
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        model.save_pretrained(folder)
        processor = transformers.AutoProcessor.from_pretrained(name)
        processor.image_processor.do_image_splitting = False  # Each tile takes a CPU seconds.
        processor.save_pretrained(folder)
        return model, transformers.AutoProcessor.from_pretrained(folder)
    family, tokenizer = FAMILIES[name], make_tokenizer()
    text, tower = family.options | {"vocab_size": VOCAB + 64}, family.tower
    if family.model_type == "gemma3":
        marks = dict(zip(["boi_token", "image_token", "eoi_token"], _GEMMA, strict=True))
        tokenizer.add_tokens(_GEMMA, special_tokens=True)
        tokenizer.add_tokens(["\n", "\n\n", "\n\n\n", "\n\n\n\n"])
        tokenizer.save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks)
        own = {"boi_token_index": VOCAB, "image_token_index": VOCAB + 1}
        own |= {"eoi_token_index": VOCAB + 2, "mm_tokens_per_image": 4}
        tower = tower | {"image_size": 64, "patch_size": 8, "vision_use_head": False}
        pixels = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
        processor = transformers.Gemma3Processor(
            pixels, tokenizer, _TEMPLATE.replace("IMAGE", _GEMMA[0]), image_seq_length=4
        )
    elif family.model_type == "gemma4":
        marks = {f"{each}_token": mark for each, mark in _GEMMA_4.items()}
        tokenizer.add_tokens([*marks.values()], special_tokens=True)
        tokenizer.pad_token = tokenizer.eos_token
        tokenizer.save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks)
        own = {f"{each}_id": VOCAB + place for place, each in enumerate(marks)}
        text["vocab_size_per_layer_input"] = text["vocab_size"]
        tower = tower | {"default_output_length": 70}
        processor = transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(max_soft_tokens=70),
            tokenizer,
            transformers.Gemma4VideoProcessor(),
            _TEMPLATE.replace("IMAGE", _GEMMA_4["image"]),
        )
    else:
        tokenizer.add_tokens(_QWEN, special_tokens=True)
        names = ["vision_start", "image", "vision_end", "video"]
        own = {f"{each}_token_id": VOCAB + place for place, each in enumerate(names)}
        newer = family.model_type != "qwen2_5_vl"
        sizes = {
            "patch_size": 16 if newer else 14,
            "size": {"shortest_edge": 3136, "longest_edge": 20_000},
        }
        if not family.model_type.startswith("qwen3_5"):
            tower = tower | {"deepstack_visual_indexes" if newer else "fullatt_block_indexes": [0]}
        kind = transformers.Qwen3VLProcessor if newer else transformers.Qwen2_5_VLProcessor
        video = transformers.Qwen3VLVideoProcessor if newer else transformers.Qwen2VLVideoProcessor
        template = _TEMPLATE.replace("IMAGE", "".join(_QWEN[:3]))
        processor = kind(
            transformers.Qwen2VLImageProcessor(**sizes), tokenizer, video(), chat_template=template
        )
    model = save_family(Family(family.model_type, text, tower), folder, **own)
    processor.save_pretrained(folder)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def asking(images, text="What are these?"):
    parts = [{"type": "image", "image": each} for each in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def processed(processor, messages, **options):
    return processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


@torch.no_grad()
def seen_gap(model, processor, images, prompt, sample, **options):
    """A trainer has the ids and the images, and makes the pixels again."""
    inputs = dict(processed(processor, [asking(images)], **options))
    ids = torch.tensor([prompt + sample.token_ids])
    is_image = ids == model.config.image_token_id
    inputs |= {name: is_image.long() for name in inputs if name.endswith("token_type_ids")}
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    logits = model(**inputs).logits[0, len(prompt) - 1 : -1]
    logits[:, model.config.image_token_id] = -torch.inf
    return (pick(logits, sample.token_ids) - torch.tensor(sample.logprobs)).abs().max() / TOLERANCE
