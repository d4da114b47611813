"""An environment of verifiers. It runs on this machine, and samples through the episode's endpoint."""

import asyncio
import hashlib
import itertools
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .agents import LLM, serve_function
from .channel import Channel, Refusal
from .library import confine, send_rows, wanted


def run_scripts_in_this_python() -> None:
    """verifiers would download uv, and then an environment for each harness's script."""
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime

    async def prepare(runtime: Any, script: str | bytes, *_: object, **__: object) -> list[str]:
        source = script.encode() if isinstance(script, str) else script
        path = Path(runtime.scripts_dir) / f"{hashlib.sha256(source).hexdigest()}.py"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(source)
            partial.replace(path)
        return [sys.executable, str(path)]

    SubprocessRuntime.prepare_uv_script = prepare


def resolve(settings: dict[str, Any]) -> Any:
    """The environment's config, with nothing left to a hosted default."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.runtimes import SubprocessConfig
    from verifiers.v1.utils import loaders

    written = settings["config"]
    taskset = {**written.get("taskset", {}), "id": settings["taskset"]}
    config = loaders.resolve_env_config({**written, "taskset": taskset})
    for role, agent in agent_config_fields(config).items():
        if "runtime" in written.get(role, {}):
            continue
        if agent.harness is None and loaders.default_harness_id(settings["taskset"]) == "bash":
            # verifiers would give the policy a shell.
            agent.harness = loaders.harness_config_type("null")(id="null")
        harness = config.agent_harnesses()[role]
        is_hosted = agent.runtime.type not in ("subprocess", "docker", "apptainer")
        if is_hosted and loaders.harness_class(harness.id).EXECUTES_CODE:
            raise Refusal(
                f"the harness `{harness.id}` runs what the policy writes; say where, as in "
                f'config.{role}.runtime.type = "docker", or "subprocess" for this machine with no sandbox'
            )
        if is_hosted:
            agent.runtime = SubprocessConfig()
    return config


class Taskset:
    def __init__(self, channel: Channel) -> None:
        confine(channel)
        from verifiers.v1.agent import Agents
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils.loaders import load_environment

        if not channel.settings["library"]["allow_network"]:
            run_scripts_in_this_python()
        config = resolve(channel.settings)
        self.environment = load_environment(config)
        self.tasks = list(itertools.islice(self.environment.taskset, wanted(channel)))
        self.agents = agent_config_fields(config)
        # An environment says in `setup` which of its roles are not to be trained, such as a judge.
        stand_ins = Agents(config, lambda *_: SimpleNamespace(trainable=True))
        asyncio.run(self.environment.setup(stand_ins))
        self.unpinned = [role for role, agent in self.agents.items() if agent.model is None]
        self.learners = [role for role in self.unpinned if getattr(stand_ins, role).trainable]
        if not self.tasks or not self.learners:
            raise Refusal(f"{channel.settings['taskset']} has no tasks, or no role that can be trained")

    async def play(self, item: dict[str, Any], llm: LLM) -> dict[str, Any]:
        """One role learns in an episode, so that a group compares like with like."""
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig

        for role in self.unpinned:
            if role != item["role"]:
                is_learner = role in self.learners
                self.agents[role].model = llm.unrecorded_model if is_learner else llm.untrained_model
        client = EvalClientConfig(base_url=llm.base_url, api_key_var="OPENAI_API_KEY")
        context = ModelContext(llm.model, client)
        async with self.environment.serving():
            episode = await self.environment.run_episode(self.tasks[item["id"]], context)
        if not self.environment.complete(episode):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            why = f"{errors[-1].type}: {errors[-1].message[-500:]}" if errors else "the episode failed"
            raise Refusal(why)
        traces = [trace for trace in episode.traces if trace.agent.name == item["role"]]
        if not traces:
            raise Refusal(f"the role `{item['role']}` had no part in the episode")
        rewards = {f"rewards/{name}": it.score for name, it in traces[-1].rewards.items() if it is not None}
        reward = sum(trace.reward for trace in traces) / len(traces)
        return {"reward": reward, "metrics": {**traces[-1].metrics, **rewards}}


def rows(channel: Channel) -> None:
    taskset = Taskset(channel)
    by_content: dict[str, int] = {}
    for index, task in enumerate(taskset.tasks):
        by_content.setdefault(task.data.model_dump_json(exclude={"idx", "id", "name"}), index)
    items = []
    for content, index in by_content.items():
        digest = hashlib.sha256(content.encode()).hexdigest()[:16]
        role = taskset.learners[index % len(taskset.learners)]
        items.append({"id": index, "role": role, "digest": digest})
    # A taskset may be sorted by its subject or its difficulty.
    random.Random(0).shuffle(items)
    send_rows(channel, items)


def serve(channel: Channel) -> None:
    serve_function(channel, Taskset(channel).play)
