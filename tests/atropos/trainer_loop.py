"""A trainer that speaks Atropos's API, and checks every batch against the worker's own scores.

usage: python trainer_loop.py SERVER_URL WORKER_URL ADAPTER
"""

import sys
import time

import requests

SERVER, WORKER, ADAPTER = sys.argv[1:]
BATCH_SIZE, STEPS, SWAP_STEP = 8, 8, 2


def sampler_gap(group):
    """Against the weights that the worker serves now."""
    gap = 0.0
    for tokens, labels, logprobs in zip(
            group["tokens"], group["masks"], group["inference_logprobs"], strict=True):
        request = {"prompt": {"prompt_token_ids": tokens}, "prompt_logprobs": 0, "max_tokens": 1}
        scored = requests.post(f"{WORKER}/generate", json=request).json()["prompt_logprobs"]
        assert labels[0] == -100 and labels[-1] == tokens[-1]
        for token, label, logprob, own in zip(tokens, labels, logprobs, scored, strict=True):
            if label == -100:
                assert logprob == 1.0
            else:
                assert label == token
                gap = max(gap, abs(logprob - own[str(token)]))
    return gap


def next_batch():
    while (batch := requests.get(f"{SERVER}/batch", timeout=10).json()["batch"]) is None:
        time.sleep(0.02)
    return batch


requests.post(f"{SERVER}/register", json={
    "wandb_group": "g", "wandb_project": "p", "batch_size": BATCH_SIZE, "max_token_len": 256,
    "checkpoint_dir": "", "save_checkpoint_interval": 0, "starting_step": 0, "num_steps": STEPS,
}).raise_for_status()
seen, gaps = set(), []
for step in range(1, STEPS + 1):
    batch = next_batch()
    assert requests.get(f"{SERVER}/status").json()["current_step"] == step
    assert sum(len(group["tokens"]) for group in batch) == BATCH_SIZE
    for group in batch:
        assert len(group) == 14 and len(group["scores"]) == len(group["tokens"])
        assert group["generation_params"] == {"temperature": 1.0} and group["overrides"] is None
        assert str(group["tokens"]) not in seen
        seen.add(str(group["tokens"]))
    gaps.append(max(map(sampler_gap, batch)))
    if step == SWAP_STEP:
        loading = {"lora_name": "new", "lora_path": ADAPTER}
        requests.post(f"{WORKER}/v1/load_lora_adapter", json=loading).raise_for_status()
# Two batches are sampled ahead, and those came from the old weights.
assert max(gaps[:SWAP_STEP] + gaps[SWAP_STEP + 2:]) < 1e-3 < gaps[SWAP_STEP], gaps
