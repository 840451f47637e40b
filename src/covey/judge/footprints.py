"""What a judge and a reward model take of a device, before either is loaded."""

import torch

from covey.judge.classifier import Classifier
from covey.judge.model import Judge
from covey.judge.rater import TOKENS_ON_ACCELERATOR
from covey.recipe import Recipe
from covey.text.footprints import layer_bytes_per_token
from covey.training import memory

CACHE_TOKENS_EACH = 512  # of judge.batch_size. A picture of 512 x 512 with its question takes about 300
FILL_TOKENS = 8192


def bytes_beside_sampler(recipe: Recipe, dtype: torch.dtype) -> int:
    """What a text run's visitors take while its sampler runs. The sampler's cache must leave that much."""
    if not recipe.serves_judge or recipe.cluster.pool_of("judge") != recipe.cluster.pool_of("sampler"):
        return 0
    rating = classifier_bytes(Classifier(recipe), dtype) if recipe.reward_model.path else 0
    is_asked = recipe.judge.is_served and recipe.reward.function
    return rating + (judge_bytes(recipe, Judge(recipe), dtype) if is_asked else 0)


def judge_bytes(recipe: Recipe, judge: Judge, dtype: torch.dtype) -> int:
    """Its weights, its cache, and its largest pass."""
    skeleton, text = judge.skeleton(), judge.config.get_text_config()
    num_heads = getattr(text, "num_attention_heads", 1)
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // num_heads
    cached = 2 * text.num_hidden_layers * (getattr(text, "num_key_value_heads", None) or num_heads) * head_dim
    num_elements = skeleton.num_parameters() + cached * cache_tokens(recipe, judge)
    filling = max(FILL_TOKENS, judge.max_length) * layer_bytes_per_token(skeleton, dtype)
    return num_elements * dtype.itemsize + max(filling, memory.WORKSPACE_BYTES)


def classifier_bytes(classifier: Classifier, dtype: torch.dtype) -> int:
    """Its weights and a batch, whose widest activations are some twenty times the hidden size."""
    skeleton = classifier.skeleton()
    working = 20 * skeleton.get_input_embeddings().weight.shape[1] * TOKENS_ON_ACCELERATOR
    return (skeleton.num_parameters() + working) * dtype.itemsize + memory.WORKSPACE_BYTES


def cache_tokens(recipe: Recipe, judge: Judge) -> int:
    """A larger cache changes only the speed: when it is full, replies take turns."""
    return max(judge.max_length, recipe.judge.cache_tokens or CACHE_TOKENS_EACH * recipe.judge.batch_size)
