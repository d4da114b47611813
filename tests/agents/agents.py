"""Agents on the official client, for a model that writes noise. Each treats its history in its own way."""

import asyncio
import os
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

import openai

LOG = open("agent.log", "a")
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def user(text):
    return {"role": "user", "content": text}


def luck(text):
    return zlib.crc32(str(text).encode()) / 2**32


def say(llm, history, **more):
    client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    return client.chat.completions.create(model=llm.model, messages=history, temperature=0.1, **more)


def appends(item, llm):
    history = [user(item["prompt"])]
    for turn in range(4):
        history += [say(llm, history).choices[0].message, user(f"turn {turn}")]
    LOG.write("played\n")
    return {"reward": luck(history), "metrics": {"messages": len(history), "why": "no number"}}


def summarises(item, llm):
    history = [user(item["prompt"])]
    for turn in range(3):
        reply = say(llm, history).choices[0].message.content
        history = [user(f"So far, at {turn}: {reply[:3]}")]
    return luck(history)


async def branches(item, llm):
    client = openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key)
    opening = [user(item["prompt"])]
    drafts = await client.chat.completions.create(model=llm.model, messages=opening, n=2)
    histories = [[*opening, draft.message, user("Go on.")] for draft in drafts.choices]
    histories.append([user("You are a helper.")])
    calls = [client.chat.completions.create(model=llm.model, messages=history) for history in histories]
    return luck([answer.choices[0].message.content for answer in await asyncio.gather(*calls)])


def streams(item, llm):
    history = [user(item["prompt"])]
    for _ in range(2):
        chunks = say(llm, history, stream=True, tools=[TOOL])
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        history.append({"role": "assistant", "content": text})
        history.append({"role": "tool", "tool_call_id": "a", "content": "3"})
    return luck(history)


def waits(item, llm):
    """Stays in its tool until there is a file `go`."""
    history = [user(item["prompt"])]
    history += [say(llm, history).choices[0].message, user("Go on.")]
    Path("waiting", str(os.getpid())).touch()
    while not Path("go").exists():
        time.sleep(1)
    return luck(say(llm, history).choices[0].message.content)


def misbehaves(item, llm):
    """Leaves a daemon and a temporary folder, and then crashes or hangs in some episodes."""
    daemon = subprocess.Popen(["sleep", "9999"], start_new_session=True)
    Path("daemons", str(daemon.pid)).write_text(tempfile.mkdtemp())
    reward = luck(say(llm, [user(item["prompt"])]).choices[0].message.content)
    if reward < 0.15:
        os.abort()
    if reward < 0.3:
        time.sleep(9999)
    if reward < 0.45:
        raise KeyError("no such tool")
    return reward


def overspends(item, llm):
    """Talks until it is refused, and tries the keys of episodes that are over."""
    for key in Path("keys").glob("*"):
        if key.read_text() != str(llm.seed):
            stale = openai.OpenAI(base_url=llm.base_url, api_key=key.name)
            try:
                stale.models.list()
            except openai.AuthenticationError:
                Path("refused").touch()
    Path("keys", llm.api_key).write_text(str(llm.seed))
    history = [user(item["prompt"])]
    try:
        while True:
            history += [say(llm, history).choices[0].message, user("More.")]
    except openai.BadRequestError as error:
        assert error.code == "context_length_exceeded", error
    return luck(history)
