"""TRL's GRPO trainer on the benchmark's work. `step_time.py --trl` runs this once for each of `SETTINGS`.

The peer gets every advantage that does not change the work: weights, gradients and moments all in bf16, where covey
keeps fp32 masters; Liger's kernels; no recomputation; no logging, dumping or saving; and an allocator that suits a
cache that grows with every token. It generates with vLLM too, if that is installed.
"""

import argparse
import json
import os
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import workload


def _continuous(**options: Any) -> dict[str, Any]:
    return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": options}


SETTINGS: dict[str, dict[str, Any]] = {
    "generate": {},
    "generate-static": {"cache_implementation": "static"},
    "continuous": _continuous(max_memory_percent=0.3),
    "continuous-graphs": _continuous(max_memory_percent=0.3, use_cuda_graph=True, max_batch_tokens=2048),
    "continuous-128": _continuous(
        max_memory_percent=0.3, use_cuda_graph=True, max_batch_tokens=2048, max_requests_per_batch=128
    ),
}
if find_spec("vllm"):
    SETTINGS["vllm"] = {"use_vllm": True, "vllm_mode": "colocate"}
LARGEST_MICRO_BATCH = 40  # sequences. TRL pads each to the step's longest, so by estimate 80 would not fit in 80 GB


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("recipe", type=Path, help="covey's, as step_time.py writes it")
    parser.add_argument("settings", choices=SETTINGS)
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()
    recipe = json.loads(arguments.recipe.read_text())

    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    import torch
    import transformers
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    on_gpu = torch.cuda.is_available()
    # cuDNN's attention makes a new plan for every length, so it pays only where the cache keeps one.
    torch.backends.cuda.enable_cudnn_sdp(arguments.settings == "generate-static")
    num_samples = recipe["train"]["prompts_per_step"] * recipe["sampling"]["n"]
    minibatch = num_samples // workload.MINIBATCHES
    micro_batch = max(size for size in range(1, LARGEST_MICRO_BATCH + 1) if minibatch % size == 0)
    config = GRPOConfig(
        output_dir=str(arguments.recipe.parent / "trl"),
        num_generations=recipe["sampling"]["n"],
        generation_batch_size=num_samples,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=minibatch // micro_batch,
        max_completion_length=recipe["sampling"]["max_response_length"],
        max_steps=arguments.steps * workload.MINIBATCHES,  # TRL counts updates
        shuffle_dataset=False,
        beta=workload.KL_COEF,
        learning_rate=workload.LEARNING_RATE,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
        use_liger_kernel=on_gpu,
        gradient_checkpointing=False,
        logging_strategy="no",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **SETTINGS[arguments.settings],
    )
    print(f"TRL {version('trl')}, Liger {config.use_liger_kernel}, micro-batches of {micro_batch}", flush=True)
    step: dict[str, float] = {}

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        step["timing_s/gen"] = time.perf_counter() - step.pop("start")  # scoring is the next thing after generation
        step["response_tokens"] = sum(map(len, completion_ids))
        print(
            f"generated in {step['timing_s/gen']:.1f} s", flush=True
        )  # so that a run that times out still says something
        return [workload.reward(completion) for completion in completions]

    class Reporter(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step % workload.MINIBATCHES == 0:
                step["start"] = time.perf_counter()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step % workload.MINIBATCHES == 0:
                if on_gpu:
                    torch.cuda.synchronize()
                    step["perf/max_memory_allocated_gb"] = torch.cuda.max_memory_allocated() / 2**30
                fields = {"step": state.global_step // workload.MINIBATCHES, **step}
                print(" - ".join(f"{name}:{value}" for name, value in fields.items()), flush=True)

    GRPOTrainer(
        model=recipe["model"]["path"],
        processing_class=transformers.AutoTokenizer.from_pretrained(recipe["model"]["tokenizer"]),
        train_dataset=Dataset.from_list(workload.read_prompts(Path(recipe["data"]["train_files"]))),
        reward_funcs=reward,
        args=config,
        callbacks=[Reporter()],
    ).train()


if __name__ == "__main__":
    main()
