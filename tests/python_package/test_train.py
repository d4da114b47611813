"""Whole runs, with the real program."""

import functools
import os
import sys
import threading
import tomllib
from pathlib import Path
from typing import Any

import pytest
import rollcage
from jupyter_client.manager import start_new_kernel


def by_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) / 1000 for ids in completion_ids]


def steps_of(run: rollcage.Run) -> list[float]:
    return [row["step"] for row in run.metrics if "train/reward" in row]


def test_closures_partials_and_names_are_weighed_and_evaluated(
    tiny: dict[str, Any], tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    (tmp_path / "beside.py").write_text("def three(prompts):\n    return [3] * len(prompts)\n")
    monkeypatch.syspath_prepend(tmp_path)
    factor = 10

    async def constant(prompts: list[str], value: float) -> list[float]:
        return [value] * len(prompts)

    functions = [
        lambda Target: [factor * target for target in Target],
        lambda prompts: [1] * len(prompts),
        functools.partial(constant, value=200),
        "beside:three",
        by_ids,
    ]
    held_out = [{"prompt": "Held out.", "Target": 7}]
    weights = [1, 0.5, 1, 1000, 1e-3]
    run = rollcage.train(**tiny, eval_dataset=held_out, reward_funcs=functions, reward_weights=weights)

    assert steps_of(run) == [1, 2]
    rewards = [row["eval/reward"] for row in run.metrics if "eval/reward" in row]
    assert rewards[-1] == pytest.approx(3270.5, abs=0.01)
    assert (run.adapter / "adapter_model.safetensors").is_file()
    assert "step 2/2" in capsys.readouterr().out


def test_any_key_of_a_recipe_reaches_its_section(tiny: dict[str, Any]) -> None:
    text = 'a "quote", \\ \n \x7f é 🙂'
    keys = {"seed": 5, "lora": {"rank": 2}, "grpo.beta": 0.25, "learning_rate": 1e-7, "stop": [text]}
    run = rollcage.train(
        **tiny, **keys, reward_funcs=by_ids, train={"checkpoint_every": 3}, reply_prefix=None
    )
    recipe = tomllib.loads((run.folder / "recipe.toml").read_text())
    assert (recipe["seed"], recipe["lora"]["rank"], recipe["grpo"]["beta"]) == (5, 2, 0.25)
    assert recipe["optimizer"]["learning_rate"] == pytest.approx(1e-7)
    assert (recipe["train"]["checkpoint_every"], recipe["train"]["batch_size"]) == (3, 4)
    assert (recipe["envs"]["python"]["stop"], recipe["envs"]["python"]["python"]) == ([text], sys.executable)


def test_the_same_rows_resume_and_others_are_refused(
    tiny: dict[str, Any], capsys: pytest.CaptureFixture[str]
) -> None:
    first = rollcage.train(**tiny, reward_funcs=[by_ids]).metrics
    other = {**tiny, "steps": 3, "train_dataset": tiny["train_dataset"][1:]}
    with pytest.raises(rollcage.RollcageError, match="holds a run with another `envs.python.train_dataset`"):
        rollcage.train(**other, reward_funcs=[by_ids])
    run = rollcage.train(**{**tiny, "steps": 3}, reward_funcs=[by_ids])
    assert "resuming after step 2" in capsys.readouterr().out
    assert steps_of(run) == [1, 2, 3]
    assert run.metrics[: len(first)] == first


def test_an_agent_trains_and_is_given_all_that_the_protocol_names(tiny: dict[str, Any]) -> None:
    import openai

    names = [name for name in vars(rollcage.LLM) if not name.startswith("_")]

    def play(item: dict[str, Any], llm: rollcage.LLM) -> float:
        assert sorted(vars(llm)) == sorted(names)
        client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key)
        messages = [{"role": "user", "content": item["prompt"]}]
        reply = client.chat.completions.create(model=llm.model, messages=messages).choices[0].message
        return sum(reply.content.encode()) / 1000

    last = rollcage.train(**tiny, agent=play).metrics[-1]
    assert last["step"] == 2 and last["tokens/trained"] > 0


def test_a_notebook_shows_progress_in_its_cell(tiny: dict[str, Any]) -> None:
    cell = f"""
import rollcage
def by_ids(completion_ids):
    return [sum(ids) for ids in completion_ids]
rollcage.train(**{tiny!r}, reward_funcs=[by_ids])
"""
    shown: list[str] = []
    # A new kernel passes a child's output on by itself, but not under pytest, nor in every notebook.
    manager, kernel = start_new_kernel(extra_arguments=["--IPKernelApp.capture_fd_output=False"])
    try:
        reply = kernel.execute_interactive(
            cell, output_hook=lambda it: shown.append(it["content"].get("text", ""))
        )
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "step 2/2" in "".join(shown)


def test_a_failure_has_the_programs_message(tiny: dict[str, Any]) -> None:
    def broken(**_: Any) -> list[float]:
        raise ValueError("no such answer")

    with pytest.raises(rollcage.RollcageError, match="num_generations.*group_size"):
        rollcage.train(**tiny, reward_funcs=[by_ids], num_generations=4)
    with pytest.raises(rollcage.RollcageError, match="--no-such-flag"):
        rollcage.train(**{**tiny, "flags": ["--no-such-flag"]}, reward_funcs=[by_ids])
    with pytest.raises(rollcage.RollcageError, match="ValueError: no such answer"):
        rollcage.train(**{**tiny, "steps": 20}, reward_funcs=[broken])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give reward_funcs, agent, or"),
        ({"reward_funcs": [by_ids], "agent": by_ids}, "not both"),
        ({"reward_funcs": [3]}, "3 is neither a function"),
        ({"reward_funcs": [functools.partial(by_ids, lock=threading.Lock())]}, "`by_ids` cannot be sent"),
        ({"reward_funcs": [by_ids], "train": {"steps": 1}}, "`train.steps` is given twice"),
        ({"reward_funcs": [by_ids], "stop": {"a"}}, "`envs.python.stop`: a recipe cannot hold"),
    ],
)
def test_wrong_arguments_are_named(tiny: dict[str, Any], arguments: dict[str, Any], message: str) -> None:
    with pytest.raises(TypeError, match=message):
        rollcage.train(**tiny, **arguments)
    assert not os.path.exists(f"{tiny['out']}/run.json")
