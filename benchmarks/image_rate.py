"""Time FlowGRPO on Qwen-Image through the real `covey train`, at the settings of the bundled `qwen-image-ocr` recipe.

The weights are random. covey serves the judge, which writes 16 tokens about each picture for the real OCR reward. They
seldom spell the target, so JPEG size is added to the reward: it differs within every group. The run is timed from
outside, so encoding prompts, decoding, judging, image dumps and logging are all counted.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import image_workload
from arithmetic import FLOPS
from image_arithmetic import image_operations
from image_workload import JUDGE_TOKENS, SHAPES, TEXT_LENGTHS, Shape
from watching import Step, covey_command, timed_steps

PHASES = ("gen", "reward", "release", "adv", "record", "old_log_prob", "update_actor")
PROFILE = "run.profile_step="
REWARD = {"ocr": {"function": "ocr_judge", "options": {"max_tokens": JUDGE_TOKENS}}, "size": {"function": "jpeg"}}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="20b", help="shallow is as wide, with 6 blocks of the 60")
    parser.add_argument("--prompts", type=int, default=4, help="in each step; an even number")
    parser.add_argument("--steps", type=int, default=3, help="the first warms up, and is not counted")
    parser.add_argument("--memory-gb", type=float, default=80, help="cap the GPU's memory at this many billion bytes")
    parser.add_argument("--work", type=Path, help="keep the models (58 GB) here for reuse, and the run folder")
    parser.add_argument("--pipeline", type=Path, help="keep just the models here, and reuse them")
    parser.add_argument("--timeout", type=float, default=1800, help="in seconds")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"settings under `system`; {PROFILE}N")
    arguments = parser.parse_intermixed_args()
    if arguments.prompts < 2 or arguments.prompts % 2 or arguments.steps < 2:
        parser.error("--prompts must be even, and --steps at least 2")
    if arguments.memory_gb <= 0:
        parser.error("--memory-gb must be above 0")
    if not all(override.startswith(("system.", PROFILE)) for override in arguments.overrides):
        parser.error(f"only settings under `system`, and {PROFILE}N, may be given: the others would change the work")
    if any(override.startswith(PROFILE) for override in arguments.overrides) and not arguments.work:
        parser.error(f"{PROFILE}N needs --work FOLDER, or the trace would be deleted with the temporary folder")
    return arguments


def write_models(folder: Path, shape: Shape) -> None:
    """In other processes, so that this one holds none of the GPU's memory."""
    print("Writing the models.", flush=True)
    (folder / "complete").unlink(missing_ok=True)
    targets = image_workload.write_transformer, image_workload.write_the_rest
    writers = [multiprocessing.Process(target=target, args=(folder, shape)) for target in targets]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    if any(writer.exitcode for writer in writers):
        sys.exit("Could not write the models.")
    (folder / "complete").touch()


def settings(models: Path, prompts: Path, run: Path, arguments: argparse.Namespace) -> list[str]:
    side = SHAPES[arguments.shape].side
    return [
        *(f"model.path={models}", f"judge.model={models / 'judge'}", "seed=0"),
        *(f"data.train_files={prompts}", "data.val_files=[]", "data.shuffle=false"),
        *("reward.function=null", "reward.options={}", f"reward.parts={json.dumps(REWARD)}"),
        *(f"denoising.height={side}", f"denoising.width={side}", "validation.every=null", "checkpoint.every=null"),
        *(f"train.prompts_per_step={arguments.prompts}", f"train.prompts_per_update={arguments.prompts // 2}"),
        *(f"train.steps={arguments.steps}", f"run.dir={run}", "run.save_model=false", "run.trackers=[]"),
        *arguments.overrides,
    ]


def check_work(steps: list[Step], run: Path) -> None:
    if any(step["reward/tied_groups"] or step["actor/skipped_updates"] for step in steps):
        sys.exit("A group's rewards were all the same, or an update was skipped, so less than the whole work was done.")
    lines = [line for dump in run.glob("samples/*.jsonl") for line in dump.read_text().splitlines()]
    if {len(json.loads(line)["ocr/genrm_response"].split()) for line in lines} != {JUDGE_TOKENS}:
        sys.exit(f"The judge did not write {JUDGE_TOKENS} tokens about every picture.")


def report(steps: list[Step], card: str, arguments: argparse.Namespace) -> None:
    """The first step warms up. A profiled one is slow, and counts only if there is no other."""
    unprofiled = [step for step in steps[1:] if f"{PROFILE}{step['step']:.0f}" not in arguments.overrides]
    steady = unprofiled or steps[1:]

    def median(name: str) -> float:
        return statistics.median(step[name] for step in steady)

    count, seconds = median("perf/total_num_images"), median("seconds")
    floor = count * statistics.mean(image_operations(SHAPES[arguments.shape], n) for n in TEXT_LENGTHS) / FLOPS
    print(f"\n{count / seconds:.3f} images/s on {card}: {count:.0f} images in a steady step of {seconds:.1f} s")
    if not unprofiled:
        print("  The only steady step was profiled, which slows it.")
    phases = {phase: median(f"timing_s/{phase}") for phase in PHASES}
    phases["the rest"] = seconds - sum(phases.values())
    print("  phases, in seconds: " + ", ".join(f"{phase} {value:.1f}" for phase, value in phases.items()))
    print(f"  arithmetic at {FLOPS / 1e12:.0f} TFLOP/s: {floor:.3g} s; the step is {seconds / floor:.2f} times that")
    print(f"  utilisation in the updates: {median('perf/mfu/actor'):.0%}")
    peak, host = steps[-1]["perf/max_memory_allocated_gb"], steps[-1]["host_bytes"] / 2**30
    print(f"  peak memory: {peak:.1f} GiB on the device, and {host:.1f} GiB on the host")
    print(f"  images that needed an old pass: {median('perf/replayed_images'):.0f}")
    print(f"  share of steps clipped: {median('actor/pg_clipfrac'):.2f}")
    gap = max(step["rollout_corr/logprob_abs_diff_max"] for step in steps)
    print(f"  largest gap between the sampler's log-probability and the trainer's: {gap:.2g}")


def main() -> None:
    arguments, cards = parse_arguments(), []

    def note_card(line: str) -> None:
        cards.extend(re.findall(r"^Training .* on (.+?), in ", line))

    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.work or Path(temporary)
        models = arguments.pipeline or folder / f"image-{arguments.shape}"
        prompts, run = folder / "image-prompts.jsonl", folder / "image-run"
        if not all((models / name).exists() for name in ("complete", "judge")):
            write_models(models, SHAPES[arguments.shape])
        folder.mkdir(parents=True, exist_ok=True)
        image_workload.write_prompts(prompts, arguments.prompts * arguments.steps)
        shutil.rmtree(run, ignore_errors=True)
        command = [*covey_command(arguments.memory_gb * 1e9), "train", "qwen-image-ocr"]
        steps = []
        for step in timed_steps(
            command + settings(models, prompts, run, arguments), arguments.timeout, None, note_card
        ):
            steps.append(step)
            phases = ", ".join(f"{phase} {step[f'timing_s/{phase}']:.1f}" for phase in PHASES)
            print(f"step {step['step']:.0f}: {step['seconds']:.1f} s ({phases})", flush=True)
        if len(steps) < arguments.steps:
            sys.exit(1)
        check_work(steps, run)
    report(steps, cards[0], arguments)


if __name__ == "__main__":
    main()
