"""Time steps of the real `covey train` on named workloads, and with --trl, of TRL on the same work.

Each runs as a process of its own and is timed from outside, from one step's log line to the next, so everything that a
user waits for is counted: sampling, scoring, the reference and old passes, the updates, sample dumps and logging.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import arithmetic
import trl_peer
import workload
from watching import Step, covey_command, timed_steps
from workload import WORKLOADS, Workload

PROFILE = "run.profile_step="
COMPARABLE = 0.1  # by how much two runs' token counts may differ


@dataclass
class Run:
    """A trainer's process, as it was seen from outside."""

    name: str
    steps: list[Step]
    card: str = ""

    @property
    def steady(self) -> list[Step]:
        """The first step warms up. A profiled one is slow, and counts only if there is no other."""
        return [step for step in self.steps[1:] if not step["profiled"]] or self.steps[1:]

    def median(self, name: str) -> float:
        return statistics.median(step.get(name, 0) for step in self.steady)

    def mean(self, name: str) -> float:
        return statistics.mean(step[name] for step in self.steady)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="NAME | KEY=VALUE",
        help=f"any of {', '.join(WORKLOADS)} (by default, the first); settings under `system`; {PROFILE}N",
    )
    parser.add_argument("--work", type=Path, help="keep models and compiled code here for reuse, and the run folders")
    parser.add_argument("--shape", choices=workload.SHAPES, help="this and the next four change the named workloads")
    parser.add_argument("--prompts", type=int, help="in each step; a multiple of 4")
    parser.add_argument("--max-response-length", type=int)
    parser.add_argument("--steps", type=int, help="the first warms up, and is not counted")
    parser.add_argument("--memory-gb", type=float, help="cap the GPU's memory at this many billion bytes")
    parser.add_argument("--trl", action="store_true", help="time TRL too, on grpo-*; it needs the `bench` extra")
    parser.add_argument("--trl-settings", action="append", choices=trl_peer.SETTINGS, help="by default, all of them")
    parser.add_argument("--trl-steps", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=1200, help="seconds for each process")
    arguments = parser.parse_intermixed_args()
    arguments.overrides = [word for word in arguments.words if "=" in word]
    arguments.names = [word for word in arguments.words if "=" not in word] or [next(iter(WORKLOADS))]
    if unknown := [name for name in arguments.names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}; there are {', '.join(WORKLOADS)}")
    if arguments.prompts is not None and (arguments.prompts < 1 or arguments.prompts % workload.MINIBATCHES):
        parser.error("--prompts must be a multiple of 4")
    if any(count is not None and count < 2 for count in (arguments.steps, arguments.trl_steps)):
        parser.error("each run needs at least 2 steps")
    if arguments.memory_gb is not None and arguments.memory_gb <= 0:
        parser.error("--memory-gb must be above 0")
    if not all(override.startswith(("system.", PROFILE)) for override in arguments.overrides):
        parser.error(f"only settings under `system`, and {PROFILE}N, may be given: the others would change the work")
    if any(override.startswith(PROFILE) for override in arguments.overrides) and not arguments.work:
        parser.error(f"{PROFILE}N needs --work FOLDER, or the trace would be deleted with the temporary folder")
    if arguments.trl and not any(name.startswith("grpo-") for name in arguments.names):
        parser.error("--trl needs one of the grpo-* workloads")
    return arguments


def chosen(name: str, arguments: argparse.Namespace) -> Workload:
    flags = {flag: getattr(arguments, flag) for flag in ("shape", "prompts", "max_response_length", "steps")}
    flags["device_bytes"] = arguments.memory_gb and arguments.memory_gb * 1e9
    return replace(WORKLOADS[name], **{flag: value for flag, value in flags.items() if value is not None})


def write_models(works: Iterable[Workload], folder: Path) -> None:
    if missing := [work for work in works if not work.model_folder(folder).exists()]:
        print("Writing the models.", flush=True)
        # In another process, so that this one holds none of the GPU's memory.
        writer = multiprocessing.Process(target=workload.write_missing_models, args=(missing, folder))
        writer.start()
        writer.join()
        if writer.exitcode:
            sys.exit("Could not write the models.")


def watch(name: str, command: list[object], work: Workload, arguments: argparse.Namespace) -> Run:
    print(f"\n== {name}", flush=True)
    run, caches = Run(name, []), compile_caches(work, arguments)

    def note_card(line: str) -> None:
        if found := re.match(r"Training .* on (.+?), in ", line):
            run.card = found[1]

    environment = {"TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"), "TRITON_CACHE_DIR": str(caches / "triton")}
    for step in timed_steps(command, arguments.timeout, environment, note_card):
        if "response_length/mean" in step:
            step["response_tokens"] = step["response_length/mean"] * work.prompts * work.copies * work.n
        step["profiled"] = bool(run.card) and f"{PROFILE}{step['step']:.0f}" in arguments.overrides
        step["outside"] = step["seconds"] - sum(step[f"timing_s/{phase}"] for phase in phases(step))
        run.steps.append(step)
        parts = ", ".join(f"{phase} {step[f'timing_s/{phase}']:.2f}" for phase in phases(step))
        tokens = f"{step['response_tokens']:,.0f} response tokens"
        print(f"step {step['step']:.0f} ({parts}): {step['seconds']:.2f} s; {tokens}", flush=True)
    return run


def compile_caches(work: Workload, arguments: argparse.Namespace) -> Path:
    return arguments.work / "compiled" / work.shape


def phases(step: Step) -> list[str]:
    return [name.removeprefix("timing_s/") for name in step if name.startswith("timing_s/") and name != "timing_s/step"]


def summarize(run: Run) -> None:
    seconds, last = [step["seconds"] for step in run.steady], run.steps[-1]
    print(
        f"{run.name}{run.card and ', on ' + run.card}: {run.median('seconds'):.2f} s a step, as a median "
        f"({min(seconds):.2f} to {max(seconds):.2f} over {len(seconds)}); "
        f"{run.median('response_tokens'):,.0f} response tokens; {run.steps[0]['seconds']:.1f} s to the end of step 1"
    )
    if run.steady[0]["profiled"]:
        print("  The only steady step was profiled, which slows it.")
    parts = [f"{phase} {run.median(f'timing_s/{phase}'):.2f}" for phase in phases(last)]
    print(f"  seconds: {', '.join(parts)}; outside any phase {run.median('outside'):.2f}")
    if peak := last.get("perf/max_memory_allocated_gb"):
        print(f"  peak device memory: {peak:.1f} GiB ({peak * 2**30 / 1e9:.1f} GB)")
    print(f"  peak host memory, of all processes: {last['host_bytes'] / 1e9:.1f} GB")
    if "rollout_corr/k3_kl" in last:
        print(f"  KL from sampler to trainer: {run.median('rollout_corr/k3_kl'):.2g}")
    if used := [f"{name[9:]} {run.median(name):.1%}" for name in last if name.startswith("perf/mfu/")]:
        print(f"  model FLOP utilisation: {', '.join(used)}")
    sys.stdout.flush()


def set_beside_floor(run: Run, work: Workload, dumps: Path) -> None:
    shape = workload.SHAPES[work.shape]
    for step in run.steady:
        groups = arithmetic.read_lengths(dumps / f"{step['step']:.0f}.jsonl", workload.image_token(shape))
        step["image_tokens"] = statistics.mean(group.image for group in groups)
        step["prompt_tokens"] = sum(group.prompt for group in groups)
        step["floor"] = arithmetic.step_seconds(shape, groups, work.critic, work.tower)
        step["update_floor"] = arithmetic.update_seconds(shape, groups, work.tower)
        step["weight_bytes"], step["cache_bytes"] = arithmetic.generation_bytes(shape, groups)
    print(
        f"  lengths: responses {run.median('response_length/mean'):,.0f}, the longest "
        f"{run.median('response_length/max'):,.0f}; prompts {run.median('prompt_length/mean'):,.0f}, or "
        f"{run.median('prompt_tokens'):,.0f} tokens if each group's is counted once\n"
        f"  arithmetic at {arithmetic.FLOPS / 1e12:.0f} TFLOP/s: {run.median('floor'):.3g} s; "
        f"the step takes {run.median('seconds') / run.median('floor'):.2f} times that"
    )
    if work.images:
        print(f"  of a prompt's tokens, {run.median('image_tokens'):,.0f} are its image's")
    weights, cache = run.median("weight_bytes"), run.median("cache_bytes")
    line = f"  generation reads at least {weights / 1e12:.3g} TB of weights and {cache / 1e12:.3g} TB of cache"
    if rate := next((rate for card, rate in arithmetic.BYTES_A_SECOND.items() if card in run.card), None):
        least = (weights + cache) / rate
        line += f": {least:.3g} s at {rate / 1e12} TB/s; it takes {run.median('timing_s/gen') / least:.2f} times that"
    print(line, flush=True)


def time_covey(name: str, work: Workload, arguments: argparse.Namespace, problems: list[str]) -> Run | None:
    """Returns the run if it had a steady step."""
    folder = arguments.work / "runs" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    work.write_prompts(folder / "prompts.jsonl", max(work.steps, arguments.trl_steps))
    (folder / "recipe.yaml").write_text(json.dumps(work.recipe(work.model_folder(arguments.work), folder)))
    command = [*covey_command(work.device_bytes), "train", folder / "recipe.yaml", *arguments.overrides]
    run = watch(name, command, work, arguments)
    if len(run.steps) < work.steps:
        problems.append(f"{name} finished only {len(run.steps)} of {work.steps} steps.")
    if len(run.steps) < 2:
        return None

    summarize(run)
    set_beside_floor(run, work, folder / "run" / "samples")
    files = [path for path in compile_caches(work, arguments).rglob("*") if path.is_file()]
    late = sorted(path.name for path in files if path.stat().st_mtime > run.steps[0]["time"])
    print(f"  files in the compile caches: {len(files)}, of which written after step 1: {len(late)}", *late[:8])
    if late and work.from_cold:
        problems.append(f"{name} compiled after step 1.")
    if any(step["reward/tied_groups"] or step["actor/skipped_updates"] for step in run.steps):
        problems.append(f"In {name} a group tied or an update was skipped, so less than the whole work was done.")
    if work.host_bytes and run.steps[-1]["host_bytes"] > work.host_bytes:
        problems.append(f"{name} held over {work.host_bytes / 1e9:.0f} GB of host memory.")
    sys.stdout.flush()
    return run


def are_comparable(one: Run, other: Run, problems: list[str]) -> bool:
    if abs(one.mean("response_tokens") / other.mean("response_tokens") - 1) <= COMPARABLE:
        return True
    problems.append(
        f"The token counts of {one.name} and {other.name} differ by over {COMPARABLE:.0%}, so their times cannot be "
        "compared. Use more prompts or steps."
    )
    return False


def time_steps(name: str, work: Workload, arguments: argparse.Namespace, problems: list[str]) -> None:
    ours, peers = time_covey(name, work, arguments, problems), []
    if not (ours and arguments.trl and name.startswith("grpo-")):
        return
    for settings in arguments.trl_settings or trl_peer.SETTINGS:
        command = [trl_peer.__file__, arguments.work / "runs" / name / "recipe.yaml", settings, arguments.trl_steps]
        if (peer := watch(f"TRL ({settings})", command, work, arguments)).steady:
            summarize(peer)
            peers.append(peer)
        else:
            print(f"{peer.name}: no steady step")
    if peers and are_comparable(best := min(peers, key=lambda peer: peer.median("seconds")), ours, problems):
        print(f"\ncovey is {best.median('seconds') / ours.median('seconds'):.1f} times as fast as {best.name}.")


def time_sharing(name: str, work: Workload, arguments: argparse.Namespace, problems: list[str]) -> None:
    """Written out once for each of its responses, a prompt makes groups of one, which have nothing to share."""
    shared = time_covey(name, work, arguments, problems)
    apart = shared and time_covey(f"{name}-apart", replace(work, n=1, copies=work.n), arguments, problems)
    if shared and apart:
        are_comparable(shared, apart, problems)
        took, floor = ([run.mean(key) for run in (apart, shared)] for key in ("timing_s/update_actor", "update_floor"))
        print(
            f"\nWith shared prompts the update is {took[0] / took[1]:.2f} times as fast: {took[1]:.2f} s against "
            f"{took[0]:.2f} s, as means, for {shared.mean('response_tokens'):,.0f} response tokens against "
            f"{apart.mean('response_tokens'):,.0f}. Arithmetic allows {floor[0] / floor[1]:.2f}."
        )
        ours, theirs = shared.mean("seconds"), apart.mean("seconds")
        print(f"The whole step is {theirs / ours:.2f} times as fast: {ours:.2f} s against {theirs:.2f} s.")


def time_sharding(name: str, work: Workload, arguments: argparse.Namespace, problems: list[str]) -> None:
    sharded = time_covey(name, work, arguments, problems)
    whole = sharded and time_covey(f"{name}-not", replace(work, sharded=False), arguments, problems)
    if sharded and whole:
        are_comparable(sharded, whole, problems)
        ours, theirs = sharded.median("seconds"), whole.median("seconds")
        print(f"\nSharded, a step takes {ours / theirs:.3f} times as long: {ours:.2f} s against {theirs:.2f} s.")


def time_start(name: str, work: Workload, arguments: argparse.Namespace, problems: list[str]) -> None:
    shutil.rmtree(compile_caches(work, arguments), ignore_errors=True)
    cold = time_covey(f"{name}-cold", work, arguments, problems)
    warm = cold and time_covey(f"{name}-warm", replace(work, from_cold=False), arguments, problems)
    if cold and warm:
        print(
            f"\nFrom the command to the end of step 1: {cold.steps[0]['seconds']:.1f} s with empty compile caches, "
            f"and {warm.steps[0]['seconds']:.1f} s with warm ones."
        )


def measure_for(work: Workload) -> Callable[[str, Workload, argparse.Namespace, list[str]], None]:
    comparisons = {time_start: work.from_cold, time_sharing: work.against_unshared, time_sharding: work.sharded}
    return next(filter(comparisons.get, comparisons), time_steps)


def main() -> None:
    arguments, problems = parse_arguments(), list[str]()
    with tempfile.TemporaryDirectory() as temporary:
        arguments.work = (arguments.work or Path(temporary)).absolute()
        works = {name: chosen(name, arguments) for name in arguments.names}
        write_models(works.values(), arguments.work)
        for name, work in works.items():
            measure_for(work)(name, work, arguments, problems)
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
