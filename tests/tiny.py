"""Tiny real models, tokenizers and recipes, and ways to look inside a run."""

import json
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
import transformers

from covey import assemble
from covey.buffer import Buffer
from covey.data.order import Plan
from covey.protocols import Roles
from covey.recipe import load_recipe

BEGIN, END, OTHER_END = 1, 2, 7  # END is the padding too
SPECIAL = ["<unk>", "<s>", "</s>", "<plan>", "</plan>"]
WORDS = [*SPECIAL, "a", "b", "|", "ab", *"cdefghijklmnopqrstuvwxyz0123456789 #.,?"]
WORDS += [chr(0x3B1 + index) if index < 25 else chr(0x430 + index - 25) for index in range(100 - len(WORDS))]
ID = {word: index for index, word in enumerate(WORDS)}

SHAPE = {
    "vocab_size": 128,  # more than the tokenizer's 100
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large enough that attention, and so any fault in it, shows in the logits
    "bos_token_id": BEGIN,
    "eos_token_id": END,
    "pad_token_id": END,
}
ALTERNATING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAST_FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, **ALTERNATING},
    "qwen3": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 4.0,
        "query_pre_attn_scalar": 4,
        **ALTERNATING,
    },
    "gemma3_text": {"query_pre_attn_scalar": 4, **ALTERNATING},
}


def make_model(family="llama", seed=0, **options):
    config = transformers.AutoConfig.for_model(family, **{**SHAPE, **FAST_FAMILIES.get(family, {}), **options})
    torch.manual_seed(seed)
    # The default attention ignores Gemma 2's cap, and lets Doge see ahead in a batch with no padding.
    attention = {"attn_implementation": "eager"} if family in ("gemma2", "doge") else {}
    return transformers.AutoModelForCausalLM.from_config(config, **attention).eval()


def make_tokenizer():
    """One token for each character, and one for "ab". It adds a begin token by default, as its template does."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ID, merges=[("a", "b")], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BEGIN)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=["<plan>", "</plan>"],
        chat_template="<s>{% for m in messages %}{{ m.content }}{% endfor %}{{ suffix | default('') }}",
    )


def save_checkpoint(folder, model):
    model.generation_config.eos_token_id = [END, OTHER_END]
    model.save_pretrained(folder / "model")
    make_tokenizer().save_pretrained(folder / "tokenizer")
    return {"path": str(folder / "model"), "tokenizer": str(folder / "tokenizer")}


def write_rows(path, prompts, **columns):
    rows = [
        {
            "prompt": [{"role": "user", "content": prompt}],
            "data_source": "tiny",
            "reward_model": {"ground_truth": str(index)},
            "extra_info": {"index": index},
            **columns,
        }
        for index, prompt in enumerate(prompts)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_recipe(folder, model=None, prompts=None):
    """A recipe for two steps of four prompts, scored by `reward_functions.py`."""
    folder.mkdir(exist_ok=True)
    prompts = prompts or [f"what is {index}{'?' * (3 * index)}" for index in range(8)]
    return {
        "seed": 1,
        "model": save_checkpoint(folder, model or make_model()),
        "data": {"train_files": write_rows(folder / "train.jsonl", prompts)},
        "sampling": {"n": 4, "max_response_length": 16},
        "reward": {"function": f"{Path(__file__).with_name('reward_functions.py')}:varied", "workers": 1},
        "optimizer": {"lr": 1e-3},
        "train": {"prompts_per_step": 4, "steps": 2},
        "system": {"device": "cpu"},
        "run": {"dir": str(folder / "run")},
    }


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def read_metrics(run):
    return {line["step"]: line["data"] for line in read_lines(run / "metrics.jsonl")}


class Parts(NamedTuple):
    plan: Plan
    roles: Roles
    buffer: Buffer

    def sample(self, draws):
        groups, _ = self.buffer.take(draws, lambda: None)
        self.roles.sampler.release()
        return groups

    def annotate(self, groups):
        for _, annotator in self.roles.annotators:
            groups = annotator.annotate(groups)
        return groups

    def groups(self, step=1):
        return self.annotate(self.sample(self.plan.draws(step)))


@contextmanager
def assembled(settings, *overrides, reward=None):
    """The roles of a real run, for a test to call by hand."""
    recipe = load_recipe(settings, overrides)
    with assemble.prepare(recipe, reward) as preparation:
        roles = assemble.build_roles(preparation)
        skips = recipe.reward.on_failure == "skip"
        with closing(Buffer(roles.sampler, roles.scorer, skips, preparation.needs_baselines)) as buffer:
            yield Parts(preparation.plan, roles, buffer)


def library_logprobs(model, prompt_ids, response_ids, temperature=1.0):
    """One unpadded sequence through the library's own forward pass."""
    ids = torch.tensor([*prompt_ids, *response_ids], device=model.device)
    logits = model(ids[None], use_cache=False).logits[0, len(prompt_ids) - 1 : -1, : len(WORDS)].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[len(prompt_ids) :, None])[:, 0]
