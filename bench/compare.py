"""Runs Rollcage and its peers in turn, and prints each ratio with its range over the repeats."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WITHOUT_AVX512 = {
    "ROLLCAGE_SIMD": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
# As many as the smaller of TRL's passes holds: four sequences of `reason`.
PASS_TOKENS = 768
# How far the sizes of any two episodes may differ.
SIZE_TOLERANCE = 0.02
LEARNED = 0.9
# TRL is stopped once it has taken this many times as long to learn.
PATIENCE = 6


def rows(*command: str) -> list[Any]:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]


def peer(script: str, *arguments: str) -> Any:
    return rows(sys.executable, str(Path(__file__).with_name(script)), *arguments)[-1]


def ratio(over: list[float], under: list[float]) -> str:
    middle = statistics.median(over) / statistics.median(under)
    return f"{middle:.2f} times ({min(over) / max(under):.2f} to {max(over) / min(under):.2f})"


def gigabytes(count: float | None) -> str:
    return f"{count / 1e9:.2f} GB" if count else "unknown"


def sets(*settings: str) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


@dataclass
class Comparison:
    rollcage: str
    model: str
    precision: str
    repeats: int
    warm_up: int = 1
    tuning: str = "lora"

    def ours(self, workload: str, *settings: str) -> Any:
        given = sets(f"model.name={self.model}", f"train.steps={self.repeats + 1}", *settings)
        given += sets(f"train.tuning={self.tuning}")
        flags = ["--json", "--device", "cpu", "--precision", self.precision]
        return rows(self.rollcage, "bench", workload, *flags, *given)[-1]

    def step(self, workload: str) -> None:
        count = self.warm_up + self.repeats
        # `rollcage bench` takes at least two steps.
        ours = self.ours(workload, f"train.micro_batch_tokens={PASS_TOKENS}", f"train.steps={max(count, 2)}")
        theirs = peer("trl_step.py", workload, self.model, self.precision, str(count), self.tuning)
        measured = slice(self.warm_up, count)
        times = ratio(theirs["steps"][measured], ours["steps"][measured])
        print(f"{workload}, {self.tuning}, {self.precision}: {times} as fast as TRL")
        for name, result in [("Rollcage", ours), ("TRL", theirs)]:
            steps = ", ".join(f"{seconds:.1f}" for seconds in result["steps"][measured])
            print(f"  {name:9} steps of {steps} s; peak memory {gigabytes(result['peak_memory_bytes'])}")
        parts = [f"{part} {ours[f'{part}_seconds']:.2f} s" for part in ("sampling", "training", "publishing")]
        peak = ours["yardstick"]
        print(f"  our best step: {', '.join(parts)}")
        print(
            f"  of {peak['flops_per_second'] / 1e9:.0f} GFLOP/s in f32: {ours['flops_share']:.0%} in all,"
            f" {ours['training_flops_share']:.0%} while training;"
            f" of {peak['bytes_per_second'] / 1e9:.0f} GB/s: {ours['bandwidth_share']:.0%} while sampling"
        )
        # With one-token prompts and replies, little else lies between two updates.
        shortest = [f"envs.synthetic.{name}=1" for name in ("prompt_words", "train_max_tokens")]
        swap = self.ours(workload, *shortest, "envs.synthetic.group_size=2", "train.batch_size=2")
        seconds = swap["publishing_seconds"] + swap["sampling_seconds"]
        print(f"  from an update to a token of it: {seconds:.3f} s, {seconds / ours['seconds_per_step']:.1%}")

    def judge(self) -> None:
        self.step("judge")

    def reason(self) -> None:
        self.step("reason")

    def agent(self) -> None:
        arguments = [self.model, self.precision, str(self.repeats + 1)]
        ours = peer("agent_step.py", self.rollcage, *arguments)
        theirs = peer("trl_agent_step.py", *arguments)
        for size in ("episode_tokens", "sampled_tokens"):
            both = ours[size] + theirs[size]
            if len(ours[size]) != len(theirs[size]) or max(both) > min(both) * (1 + SIZE_TOLERANCE):
                sys.exit(f"the episodes differ in {size}: {ours[size]} in Rollcage, {theirs[size]} in TRL")
        print(f"agent, {self.precision}: {ratio(theirs['steps'][1:], ours['steps'][1:])} as fast as TRL")
        for name, result in [("Rollcage", ours), ("TRL", theirs)]:
            steps = ", ".join(f"{seconds:.1f}" for seconds in result["steps"][1:])
            tokens = statistics.mean(result["episode_tokens"])
            sampled = statistics.mean(result["sampled_tokens"])
            print(f"  {name:9} steps of {steps} s; {tokens:.1f} tokens an episode, {sampled:.1f} sampled")
        tree = ours["tree_tokens"]
        print(f"  the trees of our {len(ours['steps'])} groups have {tree} tokens")
        for role in ("worker", "trainer"):
            computed = ours[f"{role}_tokens"]
            print(f"  the {role} computed {computed:.0f}: {computed / tree:.3f} times")

    def decode(self) -> None:
        build = [str(Path(__file__).with_name("build-llama-cpp")), os.environ.get("ROLLCAGE_SIMD", "native")]
        program = subprocess.run(build, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
        ours = Comparison(self.rollcage, self.model, "bf16", self.repeats).ours("decode")
        sizes = [str(number) for number in (ours["prompt_tokens"], ours["new_tokens"], self.repeats)]
        theirs = peer("llama_bench.py", program, self.model, *sizes)
        print("decode, 16 bits: tokens/s against llama.cpp's best settings for each row")
        for name, rates in ours["tokens_per_second"].items():
            best = theirs[name]
            figures = f"{statistics.median(rates):.0f} against {statistics.median(best['rates']):.0f}"
            print(f"  {name:12} {ratio(rates, best['rates'])}: {figures} ({best['settings']})")

    def learn(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            given = sets(f"model.name={self.model}", "envs.pairwise_judgement.steps_per_eval=5")
            flags = ["--json", "--precision", self.precision, "--out", f"{folder}/run"]
            seconds = 0.0
            for row in rows(self.rollcage, "run", "quickstart", *flags, *given):
                seconds += row.get("time/step_seconds", 0.0)
                if row.get("eval/percent_correct", 0.0) >= LEARNED:
                    break
            else:
                sys.exit(f"Rollcage did not reach {LEARNED:.0%}")
            preview = [str(Path(self.rollcage).with_name("envctl")), "preview", "pairwise_judgement"]
            preview += ["--json", "--count", "1000"]
            preview += sets("custom_system_prompt=Pick the best answer.", "verdict_only=true")
            items = [rows(*preview, *sets(f"{part}_dataset=builtin:easy")) for part in ("train", "eval")]
            Path(folder, "items.json").write_text(json.dumps(items))
            # TRL computes the prompt again for each reply, so it gets a quarter of our group.
            flags = ["--letters=ABCD", "--group=16", f"--precision={self.precision}"]
            flags += [f"--accuracy={LEARNED}", f"--seconds={PATIENCE * seconds}"]
            theirs = peer("trl_learn.py", f"{folder}/items.json", self.model, *flags)
        bound = "" if theirs["accuracy"] >= LEARNED else "over "
        print(
            f"time to {LEARNED:.0%} held-out: {bound}{theirs['seconds'] / seconds:.1f} times as fast as TRL"
        )
        print(f"  Rollcage  {seconds:.0f} s, {row['step']} steps")
        print(
            f"  TRL       {theirs['accuracy']:.0%} after {theirs['seconds']:.0f} s, {theirs['steps']} steps"
        )

    def flat(self) -> None:
        small = ["prompt_words=32", "train_max_tokens=2", "group_size=4"]
        settings = [f"envs.synthetic.{setting}" for setting in small]
        resident = self.ours("judge", *settings, "train.batch_size=4", "train.steps=500")["resident_bytes"]
        held = [f"{gigabytes(resident[step - 1])} at {step}" for step in (50, 100, 200, 300, 400, 500)]
        print(f"memory by step: {', '.join(held)}")

    def large(self) -> None:
        sizes = ["prompt_words=2048", "train_max_tokens=4096", "group_size=16"]
        settings = [f"envs.synthetic.{setting}" for setting in sizes]
        settings += ["train.batch_size=16", "train.steps=1", "queue.rollout_timeout_seconds=36000"]
        with tempfile.TemporaryDirectory() as folder:
            command = [self.rollcage, "run", "bench-reason", "--precision", self.precision, "--out", folder]
            child = subprocess.Popen([*command, *sets(f"model.name={self.model}", *settings)])
            _, status, usage = os.wait4(child.pid, 0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"a prompt of 2,048 tokens, 16 replies of 4,096: {'failed' if status else gigabytes(peak)}")


PARTS: dict[str, Callable[[Comparison], None]] = {
    "judge": Comparison.judge,
    "reason": Comparison.reason,
    "agent": Comparison.agent,
    "decode": Comparison.decode,
    "learn": Comparison.learn,
    "flat": Comparison.flat,
    "large": Comparison.large,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("rollcage", help=argparse.SUPPRESS)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: the first two)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--qwen3.5", dest="is_hybrid", action="store_true", help="take its 0.8B shape")
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32", help="for both sides")
    parser.add_argument("--tuning", choices=["lora", "full"], default="lora", help="in `judge` and `reason`")
    parser.add_argument("--repeats", type=int, default=2, help="measured steps, after one to warm up")
    parser.add_argument("--cold", action="store_true", help="no step to warm up in `judge` and `reason`")
    parser.add_argument("--no-avx512", action="store_true", help="for both sides")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    if given.no_avx512:
        os.environ.update(WITHOUT_AVX512)
    with tempfile.TemporaryDirectory() as folder:
        model = peer("qwen3_5_shape.py", given.model, folder)["folder"] if given.is_hybrid else given.model
        warm_up = 0 if given.cold else 1
        repeats = max(given.repeats, 1)
        comparison = Comparison(given.rollcage, model, given.precision, repeats, warm_up, given.tuning)
        for part in given.parts or list(PARTS)[:2]:
            PARTS[part](comparison)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
