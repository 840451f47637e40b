"""Time a GRPO step of the real `covey train`, and with --trl, of TRL on the same work.

Each runs as a process of its own and is timed from outside, from one step's log line to the next, so everything that a
user waits for is counted: sampling, scoring, the reference and old passes, the updates, sample dumps and logging.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

import trl_peer
import workload
from watching import Step, median, timed_steps

HERE = Path(__file__).resolve().parent
PHASES = ("gen", "reward", "ref", "adv", "old_log_prob", "update_actor", "update_weights")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=workload.SHAPES, default="0.5b")
    parser.add_argument("--prompts", type=int, default=128, help="in each step; a multiple of 4")
    parser.add_argument("--max-response-length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=8, help="the first warms up, and is not counted")
    parser.add_argument("--trl", action="store_true", help="time TRL too; it needs the `bench` extra")
    parser.add_argument("--trl-settings", action="append", choices=trl_peer.SETTINGS, help="by default, all of them")
    parser.add_argument("--trl-steps", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=1200, help="seconds for each process")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="covey settings under `system`")
    arguments = parser.parse_args()
    if arguments.prompts % workload.MINIBATCHES or min(arguments.steps, arguments.trl_steps) < 2:
        parser.error("--prompts must be a multiple of 4, and each run needs at least 2 steps")
    if not all(override.startswith("system.") for override in arguments.overrides):
        parser.error("only settings under `system` may be changed: the others would change the work")
    return arguments


def write_work(folder: Path, arguments: argparse.Namespace) -> None:
    shape = workload.SHAPES[arguments.shape]
    workload.write_model(folder / "model", shape)
    workload.write_tokenizer(folder / "tokenizer", shape)
    workload.write_prompts(
        folder / "prompts.jsonl", shape, arguments.prompts * max(arguments.steps, arguments.trl_steps)
    )
    recipe = {
        "seed": 0,
        "model": {"path": str(folder / "model"), "tokenizer": str(folder / "tokenizer")},
        "data": {"train_files": str(folder / "prompts.jsonl"), "shuffle": False},
        "sampling": {"n": workload.RESPONSES_PER_PROMPT, "max_response_length": arguments.max_response_length},
        "reward": {"function": f"{HERE / 'workload.py'}:reward"},
        "algorithm": {"kl_coef": workload.KL_COEF},
        "optimizer": {"lr": workload.LEARNING_RATE},
        "train": {
            "prompts_per_step": arguments.prompts,
            "prompts_per_update": arguments.prompts // workload.MINIBATCHES,
            "steps": arguments.steps,
        },
        "run": {"dir": str(folder / "run"), "save_model": False},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))


def watch(name: str, command: list[object], arguments: argparse.Namespace) -> list[Step]:
    print(f"\n== {name}", flush=True)
    steps: list[Step] = []
    for step in timed_steps(command, arguments.timeout):
        if "response_length/mean" in step:
            step["response_tokens"] = step["response_length/mean"] * arguments.prompts * workload.RESPONSES_PER_PROMPT
        steps.append(step)
        print(
            f"step {step['step']:.0f}: {step['seconds']:.2f} s, of which generation {step['timing_s/gen']:.2f} s; "
            f"{step['response_tokens']:,.0f} response tokens",
            flush=True,
        )
    summarize(name, steps)  # now, since a later run may take long enough to be stopped
    return steps


def summarize(name: str, steps: list[Step]) -> None:
    if len(steps) < 2:
        print(f"{name}: no steady step")
        return
    seconds = [step["seconds"] for step in steps[1:]]
    print(
        f"{name}: {median(steps, 'seconds'):.2f} s a step, as a median "
        f"({min(seconds):.2f} to {max(seconds):.2f} over {len(seconds)}); "
        f"{median(steps, 'response_tokens'):,.0f} response tokens; {steps[0]['seconds']:.0f} s to the end of step 1"
    )
    phases = [
        f"{phase} {median(steps, f'timing_s/{phase}'):.2f}" for phase in PHASES if f"timing_s/{phase}" in steps[0]
    ]
    print("  seconds:", ", ".join(phases))
    for label, key in (("peak memory, GiB", "perf/max_memory_allocated_gb"), ("prompt length", "prompt_length/mean")):
        if key in steps[-1]:
            print(f"  {label}: {steps[-1][key]:.1f}")
    if "rollout_corr/k3_kl" in steps[0]:
        print(f"  KL from sampler to trainer: {median(steps, 'rollout_corr/k3_kl'):.2g}")


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # In another process, so that this one holds none of the GPU's memory.
        writer = multiprocessing.Process(target=write_work, args=(folder, arguments))
        writer.start()
        writer.join()
        if writer.exitcode:
            sys.exit("Could not write the workload.")
        command = ["-m", "covey", "train", folder / "recipe.yaml", *arguments.overrides]
        results = {"covey": watch("covey", command, arguments)}
        for settings in (arguments.trl_settings or trl_peer.SETTINGS) if arguments.trl else []:
            sizes = arguments.prompts, arguments.trl_steps, arguments.max_response_length
            name = f"TRL ({settings})"
            results[name] = watch(name, [HERE / "trl_peer.py", folder, settings, *sizes], arguments)

    if len(results["covey"]) < arguments.steps:
        sys.exit(1)
    ours = results.pop("covey")
    if peers := {name: steps for name, steps in results.items() if len(steps) > 1}:
        name, best = min(peers.items(), key=lambda peer: median(peer[1], "seconds"))
        if abs(median(best, "response_tokens") / median(ours, "response_tokens") - 1) > 0.1:
            print("The token counts differ by over 10%, so the times cannot be compared. Use more prompts or steps.")
        else:
            print(f"\ncovey is {median(best, 'seconds') / median(ours, 'seconds'):.1f} times as fast as {name}.")


if __name__ == "__main__":
    main()
