"""The official openai client, and each of atroposlib's, against a worker.

usage: python clients.py WORKER_URL MODEL_FOLDER
"""

import asyncio
import json
import math
import sys
from pathlib import Path

import openai
import requests
from atroposlib.envs.server_handling.server_baseline import APIServerConfig
from atroposlib.envs.server_handling.server_manager import ServerManager
from transformers import AutoTokenizer

URL, MODEL = sys.argv[1:]
EXPECTED = json.loads(Path(MODEL, "expected.json").read_text())
TOKENIZER = AutoTokenizer.from_pretrained(MODEL)
CLIENT = openai.OpenAI(base_url=f"{URL}/v1", api_key="x", max_retries=0)
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]


def chat(**options):
    return CLIENT.chat.completions.create(**{"model": "any", "messages": HELLO, **options})


def refusal(**options):
    try:
        chat(**options)
    except openai.BadRequestError as error:
        return error.body["message"]
    raise AssertionError(f"{options} was accepted")


def check_completions_equal_transformers():
    assert [model.id for model in CLIENT.models.list()] == [MODEL]
    cases = EXPECTED["greedy"]
    length = min(len(case["base"]) for case in cases)
    reply = CLIENT.completions.create(
        model="any", prompt=[case["prompt_ids"] for case in cases], temperature=0, logprobs=3,
        max_tokens=length, extra_body={"ignore_eos": True})
    for choice, case in zip(reply.choices, cases, strict=True):
        assert choice.text == TOKENIZER.decode(case["base"][:length], skip_special_tokens=True)
        logprobs = choice.logprobs
        assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]
    assert reply.usage.completion_tokens == length * len(cases)


def check_streams_equal_whole_replies():
    options = {"n": 8, "seed": -5, "max_tokens": 200, "stop": ["e", "ab"], "logprobs": True}
    whole = chat(**options)
    texts, logprobs, reasons = [""] * 8, [[] for _ in range(8)], [None] * 8
    *chunks, last = chat(**options, stream=True, stream_options={"include_usage": True})
    for [choice] in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.delta.content
        logprobs[choice.index] += choice.logprobs.content
        reasons[choice.index] = choice.finish_reason
    assert last.usage == whole.usage and len(set(texts)) == 8 and "stop" in reasons
    for choice in whole.choices:
        assert choice.message.content == texts[choice.index] and "e" not in texts[choice.index]
        assert choice.logprobs.content == logprobs[choice.index]
        assert choice.finish_reason == reasons[choice.index]


def check_alternatives_stay_finite_under_a_cut():
    reply = chat(max_tokens=1, logprobs=True, top_logprobs=5, extra_body={"top_k": 1})
    [token] = reply.choices[0].logprobs.content
    values = [alternative.logprob for alternative in token.top_logprobs]
    assert len(values) == 5 and all(map(math.isfinite, values))
    assert values == sorted(values, reverse=True) and token.logprob == values[0] < 0


def check_tool_calls():
    # The call is opened for the model, and all that it may write is the two closing braces.
    options = {
        "model": "any", "messages": HELLO, "tools": TOOLS, "max_tokens": 2,
        "tool_choice": {"type": "function", "function": {"name": "now"}},
        "extra_body": {"allowed_token_ids": TOKENIZER.encode("}", add_special_tokens=False)},
    }
    message = chat(**options).choices[0].message
    [call] = message.tool_calls
    assert (message.content, call.function.name, call.function.arguments) == (None, "now", "{}")
    with CLIENT.chat.completions.stream(**options) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
    assert [(delta.name, delta.arguments) for delta in deltas] == [("now", "{}")]
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "9"}]}
    assert chat(messages=[*HELLO, message, result], tools=TOOLS, max_tokens=1).choices


def check_refusals_name_the_cause():
    assert "`frequency_penalty`" in refusal(frequency_penalty=0.5)
    assert "`n`" in refusal(n=0) and "`messages`" in refusal(messages=[])
    assert "`temperature`" in refusal(temperature="hot")
    assert "`tool_choice`" in refusal(tool_choice="required")
    assert "context of 512" in refusal(messages=[{"role": "user", "content": "日" * 300}])


async def check_atroposs_clients():
    def manager(kind):
        config = APIServerConfig(base_url=f"{URL}/v1", api_key="x", server_type=kind, model_name=MODEL)
        return ServerManager([config])

    case = EXPECTED["chat"][0]
    for kind in ["vllm", "sglang"]:
        async with manager(kind).managed_server(tokenizer=TOKENIZER) as managed:
            await managed.completion(prompt=case["text"], n=3, max_tokens=5, temperature=1.0)
            nodes = managed.get_state()["nodes"]
        assert len(nodes) == 3
        for node in nodes:
            assert node.tokens[:len(case["ids"])] == case["ids"]
            request = {"prompt": {"prompt_token_ids": node.tokens}, "prompt_logprobs": 0, "max_tokens": 1}
            scored = requests.post(f"{URL}/generate", json=request).json()["prompt_logprobs"]
            for at in range(len(case["ids"]), len(node.tokens)):
                assert abs(scored[at][str(node.tokens[at])] - node.logprobs[at]) < 1e-4
    assert len((await manager("trl").completion(prompt="Hi", n=2, max_tokens=3)).choices) == 2

    case = EXPECTED["logprobs"][0]
    teacher = await manager("vllm").get_logprobs(input_ids=case["ids"], top_k=2)
    rows = zip(teacher["prompt_topk_token_ids"][1:], teacher["prompt_topk_logprobs"][1:], strict=True)
    for (ids, logprobs), token, expected in zip(rows, case["ids"][1:], case["base"], strict=True):
        assert len(ids) >= 2 and abs(logprobs[ids.index(token)] - expected) < 2e-4 if token in ids \
            else min(logprobs) >= expected


check_completions_equal_transformers()
check_streams_equal_whole_replies()
check_alternatives_stay_finite_under_a_cut()
check_tool_calls()
check_refusals_name_the_cause()
asyncio.run(check_atroposs_clients())
