"""Multimodal models with random weights, of the real classes and in the real layout, and media to show them."""

import base64
import io
import json
import wave
from pathlib import Path

import numpy as np
import pyarrow.parquet
import tokenizers
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

QWENS = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_omni_moe")
FAMILIES = (*QWENS, "idefics3", "llava", "gemma3")

QWEN_TEMPLATE = (
    "{% macro show(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content or [] %}"
    "{% if part.type == 'image' or 'image' in part %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' or 'video' in part %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif part.type == 'audio' or 'audio' in part %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endmacro %}"
    "{% if tools %}<|im_start|>system\n<tools>{% for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}"
    "{{ '\n' }}</tools><|im_end|>\n{% endif %}"
    "{% for message in messages %}{% if message.role == 'tool' %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}"
    "{{ '\n' }}<tool_response>\n{{ show(message.content) }}\n</tool_response>"
    "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
    "{% else %}<|im_start|>{{ message.role }}\n{{ show(message.content) }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ (call.function or call) | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# These two take only lists of parts, and LLaVA's leaves the start token to the tokenizer.
SMOL_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
LLAVA_TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper }}: "
    "{% for part in message.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{% if message.content is string %}{{ message.content | trim }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<start_of_image>{% else %}{{ part.text | trim }}{% endif %}{% endfor %}{% endif %}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)

SPREAD = {"initializer_range": 0.2}  # large enough that attention, and the image, show in the logits
TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 2048}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, **SPREAD}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, **SPREAD}
TOWER |= {"image_size": 32, "patch_size": 8}
COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def save_model(folder, family, seed=0, **text_options):
    """A whole checkpoint. The tokenizer has a token for each byte, and the model has a few more than that.

    A Qwen makes a token of each 16 x 16 pixels, up to 64 of them. Idefics cuts an image into up to 2 x 2 tiles and an
    overview, with 4 tokens for each. LLaVA makes 16 tokens of any image, and Gemma 4.
    """
    folder = Path(folder)
    others = {"idefics3": _idefics, "smolvlm": _idefics, "llava": _llava, "gemma3": _gemma}
    build = _qwen if family.startswith("qwen") else others[family]
    tokenizer, config, files = build(family, text_options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if family == "qwen3_omni_moe":
            model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
        else:
            model = transformers.AutoModelForImageTextToText.from_config(config)
        if family == "gemma3":  # it starts as zeros
            torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    return str(folder)


def _tokenizer(special, template=None, adds_start=False, named=None, **roles):
    vocabulary = {character: index for index, character in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer, backend.decoder = ByteLevel(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*roles.values(), *(named or {}).values(), *special])
    if adds_start:
        start = roles["bos_token"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, backend.token_to_id(start))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, extra_special_tokens=named or {}, **roles
    )


def _text(tokenizer, options, **fields):
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    return {**TEXT, "vocab_size": 320, **ids, **fields, **options}


def _qwen(family, options):
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "audio_token": "<|audio_pad|>"}
    named |= {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"}
    named |= {"audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
    is_omni = family == "qwen3_omni_moe"
    tokenizer = _tokenizer(
        ["<|im_start|>"],
        None if is_omni else QWEN_TEMPLATE,
        named=named,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
    )
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("image", "video")}
    ids |= {
        "vision_start_token_id": tokenizer.vision_bos_token_id,
        "vision_end_token_id": tokenizer.vision_eos_token_id,
    }

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = EXPERTS if family.endswith("moe") else {}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "patch_size": 8, **SPREAD}
    vision["out_hidden_size"] = options.get("hidden_size", TEXT["hidden_size"])
    if family.startswith("qwen2"):  # its heads are always the hidden size, shared out
        text, rope = {"head_dim": 8}, {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    if family == "qwen2_vl":
        vision |= {"embed_dim": vision["hidden_size"], "hidden_size": vision["out_hidden_size"]}
    elif family == "qwen2_5_vl":
        vision |= {"window_size": 32, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    elif family == "qwen3_5":
        text = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        rope |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
        vision |= {"num_position_embeddings": 16}
    else:
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    fields = {"text_config": _text(tokenizer, options, **text, rope_parameters=rope), "vision_config": vision, **ids}

    own = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_omni_moe": "Qwen3OmniMoe"}
    name = f"{own[family]}Processor" if family in own else None
    images = {"processor_class": name or "Qwen3VLProcessor", "patch_size": 8, **COLOURS}
    files = {"chat_template": {"chat_template": QWEN_TEMPLATE}}
    if name:
        images |= {"min_pixels": 32 * 32, "max_pixels": 128 * 128}
    else:
        size = {"shortest_edge": 32 * 32, "longest_edge": 4 * 128 * 128}
        files["video_preprocessor_config"] = {**images, "video_processor_type": "Qwen3VLVideoProcessor", "size": size}
        images["size"] = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
    files["preprocessor_config"] = images = {**images, "image_processor_type": "Qwen2VLImageProcessor"}
    if not is_omni:
        return tokenizer, transformers.AutoConfig.for_model(family, **fields, **SPREAD), files

    images |= {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 16, "sampling_rate": 16000}
    audio = {"num_mel_bins": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, **SPREAD}
    audio |= {"d_model": 16, "output_dim": vision["out_hidden_size"], "downsample_hidden_size": 8}
    fields |= {"audio_config": audio, "audio_token_id": tokenizer.audio_token_id, "position_id_per_seconds": 13}
    fields |= {"audio_start_token_id": tokenizer.audio_bos_token_id, "audio_end_token_id": tokenizer.audio_eos_token_id}
    config = transformers.Qwen3OmniMoeConfig(thinker_config={**fields, **SPREAD}, enable_audio_output=False)
    return tokenizer, config, files


def _idefics(family, options):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _tokenizer(
        ["<fake_token_around_image>", "<image>", "<global-img>", *tiles],
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
        pad_token="<|im_end|>",
    )
    config = transformers.AutoConfig.for_model(
        family,
        text_config=_text(tokenizer, options, model_type="llama"),
        vision_config=TOWER,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        **SPREAD,
    )
    images = {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": True, **COLOURS}
    images |= {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    own = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
    files = {"preprocessor_config": images, "processor_config": own, "chat_template": {"chat_template": SMOL_TEMPLATE}}
    return tokenizer, config, files


def _llava(family, options):
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = _tokenizer([], adds_start=True, named={"image_token": "<image>"}, **roles)
    config = transformers.LlavaConfig(
        text_config=_text(tokenizer, options, model_type="llama"),
        vision_config={**TOWER, "model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
        image_seq_length=16,
        **SPREAD,
    )
    images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}}
    images["crop_size"] = {"height": 32, "width": 32}
    own = {"processor_class": "LlavaProcessor", "patch_size": 8, "num_additional_image_tokens": 1}
    own["vision_feature_select_strategy"] = "default"
    files = {"preprocessor_config": images, "processor_config": own, "chat_template": {"chat_template": LLAVA_TEMPLATE}}
    return tokenizer, config, files


def _gemma(family, options):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    roles = {"bos_token": "<bos>", "eos_token": "<end_of_turn>", "pad_token": "<pad>"}
    tokenizer = _tokenizer(["<start_of_turn>"], GEMMA_TEMPLATE, adds_start=True, named=named, **roles)
    layers = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=_text(tokenizer, options, query_pre_attn_scalar=16, **layers),
        vision_config={**TOWER, "vision_use_head": False},
        mm_tokens_per_image=4,
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in named},
        **SPREAD,
    )
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}, **COLOURS}
    own = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    return tokenizer, config, {"preprocessor_config": images, "processor_config": own}


def picture(width, height, seed=0):
    """A PNG file of coloured blotches."""
    blotches = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(blotches).resize((width, height), Image.Resampling.BILINEAR).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def video(width, height, num_frames, seed=0, **options):
    """An item for the `videos` column. The bounds keep the omni model from enlarging its frames."""
    frames = [picture(width, height, seed + index) for index in range(num_frames)]
    return {"video": frames, "fps": 2.0, "min_pixels": 256, "max_pixels": 128 * 128, **options}


def sound(seconds, pitch=440, rate=16000):
    """A WAV file of one tone."""
    samples = 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.round(samples * 2**15).astype("<i2").tobytes())
    return file.getvalue()


def write_rows(path, prompts, images=None, videos=None, audios=None, **columns):
    """As Parquet or JSON Lines, by the suffix. A prompt is text or messages; `images` has a list for each prompt."""
    media = {name: lists for name, lists in {"images": images, "videos": videos, "audios": audios}.items() if lists}
    rows = [
        {
            "prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt,
            "data_source": "tiny",
            "reward_model": {"ground_truth": str(index)},
            "extra_info": {"index": index},
            **{name: lists[index] for name, lists in media.items()},
            **columns,
        }
        for index, prompt in enumerate(prompts)
    ]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row, default=_data_url) + "\n" for row in rows))
    return str(path)


def _data_url(content):
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def make_recipe(folder, family, model=None):
    """Two steps of four prompts, with two images of different sizes, one, or none. `model` is one saved already."""
    folder.mkdir(exist_ok=True)
    prompts = ["is <image> like <image>?", "<image>what is it?", "what is 2?", "name <image>"] * 2
    sizes = [(64, 32), (48, 80), (32, 32)]
    images = [
        [picture(*sizes[(row + index) % 3], seed=2 * row + index) for index in range(prompt.count("<image>"))]
        for row, prompt in enumerate(prompts)
    ]
    return {
        "seed": 1,
        "model": {"path": model or save_model(folder / "model", family)},
        "data": {"train_files": write_rows(folder / "train.parquet", prompts, images)},
        "sampling": {"n": 4, "max_response_length": 8},
        "reward": {"function": f"{Path(__file__).with_name('reward_functions.py')}:varied", "workers": 1},
        "optimizer": {"lr": 1e-3},
        "train": {"prompts_per_step": 4, "steps": 2},
        "system": {"device": "cpu"},
        "run": {"dir": str(folder / "run")},
    }
