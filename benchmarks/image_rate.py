"""Time FlowGRPO on Qwen-Image through the real `covey train`, at the settings of the bundled `qwen-image-ocr` recipe.

The weights are random, so JPEG size stands in for the judge's reading: it differs within every group. The run is timed
from outside, so encoding prompts, decoding, scoring, image dumps and logging are all counted.
"""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

import image_workload
from watching import median, timed_steps

PHASES = ("gen", "reward", "adv", "old_log_prob", "update_actor")
# The command, in a process whose allocator is capped first.
TRAIN = """
import sys, torch
from covey.cli import main
if torch.cuda.is_available():
    torch.cuda.set_per_process_memory_fraction(min(1.0, {cap} / torch.cuda.mem_get_info()[1]))
main()
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=image_workload.SHAPES, default="20b", help="tiny also draws small images")
    parser.add_argument("--prompts", type=int, default=4, help="in each step; an even number")
    parser.add_argument("--steps", type=int, default=3, help="the first warms up, and is not counted")
    parser.add_argument("--memory-gb", type=float, default=80, help="cap the GPU's memory at this many billion bytes")
    parser.add_argument("--pipeline", type=Path, help="keep the pipeline (58 GB) in this folder, and reuse it")
    parser.add_argument("--timeout", type=float, default=1800, help="in seconds")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="covey settings under `system`")
    arguments = parser.parse_args()
    if arguments.prompts % 2 or arguments.steps < 2:
        parser.error("--prompts must be even, and --steps at least 2")
    if not all(override.startswith("system.") for override in arguments.overrides):
        parser.error("only settings under `system` may be changed: the others would change the work")
    return arguments


def write_pipeline(folder: Path, shape: image_workload.Shape) -> None:
    """In other processes, so that this one holds none of the GPU's memory."""
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        rest, names = pool.apply_async(image_workload.write_the_rest, [folder]), ("transformer", "text_encoder", "vae")
        pool.starmap(image_workload.write_component, [(folder, shape, name) for name in names])
        rest.get()
    (folder / "complete").touch()


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        pipeline = arguments.pipeline or folder / "pipeline"
        if not (pipeline / "complete").exists():
            write_pipeline(pipeline, image_workload.SHAPES[arguments.shape])
        image_workload.write_prompts(folder / "prompts.jsonl", arguments.prompts * arguments.steps)
        settings = [
            *(f"model.path={pipeline}", f"data.train_files={folder / 'prompts.jsonl'}", "data.val_files=[]", "seed=0"),
            *("data.shuffle=false", "reward.options={}"),
            *("reward.function=jpeg", "judge.model=null", "validation.every=null", "checkpoint.every=null"),
            *(f"train.prompts_per_step={arguments.prompts}", f"train.prompts_per_update={arguments.prompts // 2}"),
            *(f"train.steps={arguments.steps}", f"run.dir={folder / 'run'}", "run.save_model=false", "run.trackers=[]"),
            *(["denoising.height=32", "denoising.width=32"] if arguments.shape == "tiny" else []),
        ]
        program = TRAIN.format(cap=arguments.memory_gb * 1e9)
        steps = []
        for step in timed_steps(
            ["-c", program, "train", "qwen-image-ocr", *settings, *arguments.overrides], arguments.timeout
        ):
            steps.append(step)
            phases = ", ".join(f"{phase} {step[f'timing_s/{phase}']:.1f}" for phase in PHASES)
            print(f"step {step['step']:.0f}: {step['seconds']:.1f} s ({phases})", flush=True)

    if len(steps) < arguments.steps:
        sys.exit(1)
    if any(step["reward/tied_groups"] or step["actor/skipped_updates"] for step in steps):
        sys.exit("A group's rewards were all the same, or an update was skipped, so less than the whole work was done.")
    count, seconds = median(steps, "perf/total_num_images"), median(steps, "seconds")
    print(f"\n{count / seconds:.3f} images/s: {count:.0f} images in a steady step of {seconds:.1f} s")
    print(f"  peak memory: {steps[-1]['perf/max_memory_allocated_gb']:.1f} GiB")
    print(f"  images that needed an old pass: {median(steps, 'perf/replayed_images'):.0f}")
    print(f"  share of steps clipped: {median(steps, 'actor/pg_clipfrac'):.2f}")
    gap = max(step["rollout_corr/logprob_abs_diff_max"] for step in steps)
    print(f"  largest gap between the sampler's log-probability and the trainer's: {gap:.2g}")


if __name__ == "__main__":
    main()
