"""PPO's advantages, loss and gradients from PyTorch, for one of the tiny models that oracle.py writes.

usage: python ppo_oracle.py MODEL_FOLDER CASE.json GRADS.safetensors

The case gives the settings, the value head before and after some updates, and the share of the adapter's
values that the earlier weights had. Prints {advantages, targets, loss, head_gradient, clipped}.
"""

import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

folder, case = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
expected, ppo = json.loads((folder / "expected.json").read_text()), case["ppo"]
rows = [(g["prompt_ids"], c) for g in expected["batch"]["groups"] for c in g["completions"]]
sampler = expected["cases"]["default"]["sampler_logprobs"]
temperature = expected["cases"]["default"]["config"]["temperature"]


def load(share):
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).eval()
    tensors = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    for tensor in tensors.values():
        tensor.data *= share
    return model, tensors


def run(model, head, prompt, completion):
    """Log-probability, entropy and value at each trained token."""
    out = model(input_ids=torch.tensor([prompt + completion["ids"]]), output_hidden_states=True)
    places, mask = slice(len(prompt) - 1, -1), torch.tensor(completion["mask"]).bool()
    rows = (out.logits[0, places] / temperature).log_softmax(-1)
    logprobs = rows.gather(1, torch.tensor(completion["ids"])[:, None])[:, 0]
    values = out.hidden_states[-1][0, places] @ head[:-1] + head[-1]
    return logprobs[mask], -(rows.exp() * rows).sum(-1)[mask], values[mask]


earlier, _ = load(case["earlier_share"])
old, old_values, advantages, sampled = [], [], [], []
with torch.no_grad():
    for (prompt, completion), drawn in zip(rows, sampler):
        logprobs, _, values = run(earlier, torch.tensor(case["earlier_head"]), prompt, completion)
        with earlier.disable_adapter():
            reference, _, _ = run(earlier, torch.tensor(case["earlier_head"]), prompt, completion)
        rewards = -ppo["beta"] * (logprobs - reference)
        rewards[-1] += completion["reward"]
        deltas = rewards + ppo["gamma"] * torch.cat([values[1:], torch.zeros(1)]) - values
        ahead = torch.arange(len(deltas))[None] - torch.arange(len(deltas))[:, None]
        advantages.append(((ppo["gamma"] * ppo["lambda"]) ** ahead.clamp(min=0) * (ahead >= 0)) @ deltas)
        old.append(logprobs)
        old_values.append(values)
        sampled.append(torch.tensor(drawn)[torch.tensor(completion["mask"]).bool()])
old, old_values, advantages, sampled = map(torch.cat, (old, old_values, advantages, sampled))
targets = advantages + old_values
if ppo["whiten"]:
    advantages = (advantages - advantages.mean()) / (advantages.var() + 1e-8).sqrt()

(model, tensors), head = load(1), torch.tensor(case["head"], requires_grad=True)
logprobs, entropy, values = map(torch.cat, zip(*(run(model, head, *row) for row in rows)))
ratio = (logprobs - old).exp()
plain, held = -advantages * ratio, -advantages * ratio.clamp(1 - ppo["eps_low"], 1 + ppo["eps_high"])
policy = (old - sampled).exp().clamp(max=2) * torch.where(held > plain, held, plain)
bounded = values.clamp(old_values - ppo["value_clip"], old_values + ppo["value_clip"])
error, held_error = (values - targets) ** 2, (bounded - targets) ** 2
value_loss = 0.5 * torch.where(held_error > error, held_error, error)
loss = (policy + ppo["value_coef"] * value_loss - ppo["entropy_coef"] * entropy).mean()
loss.backward()
save_file({name: tensor.grad for name, tensor in tensors.items()}, sys.argv[3])
clipped = [(held > plain).float().mean().item(), (held_error > error).float().mean().item()]
print(json.dumps(dict(
    advantages=advantages.tolist(), targets=targets.tolist(), loss=loss.item(),
    head_gradient=head.grad.tolist(), clipped=clipped)))
