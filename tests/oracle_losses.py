"""The objectives of docs/algorithms.md and AdamW's steps, in PyTorch, for oracle.py."""

import contextlib
import math

import torch

DEFAULT = dict(
    objective="clip",       # clip | gspo | cispo | sft
    advantage="group_std",  # group_std | batch_std | mean | rloo
    aggregation="token",    # token | sequence | constant
    eps_low=0.2, eps_high=0.28,
    cap=3.0,                # upper bound on the ratio, or None
    anchor="sampler",       # sampler | trainer
    correction=None,        # {token,sequence}_{truncate,mask}, with the trainer anchor
    correction_range=None,  # [lo, hi]
    beta=0.0,
    kl_times_ratio=True,
    entropy_coef=0.0,
    temperature=1.0,
    use_allowed=False,
    mask_truncated=False,
)
CASES = {
    "default": {},
    "on_policy": dict(anchor="trainer"),
    "sequence_kl": dict(
        aggregation="sequence", eps_high=0.2, cap=None, beta=0.1, kl_times_ratio=False),
    "kl_ratio": dict(beta=0.1),
    "dr_grpo": dict(advantage="mean", aggregation="constant"),
    "rloo": dict(advantage="rloo"),
    "batch_std": dict(advantage="batch_std"),
    "gspo": dict(objective="gspo", aggregation="sequence", eps_low=3e-4, eps_high=4e-4, cap=None),
    "cispo": dict(objective="cispo", cap=5.0),
    "token_truncate": dict(anchor="trainer", correction="token_truncate", correction_range=[0, 2]),
    "token_mask": dict(anchor="trainer", correction="token_mask", correction_range=[0.5, 5]),
    "sequence_truncate": dict(
        anchor="trainer", correction="sequence_truncate", correction_range=[0, 3]),
    "sequence_mask": dict(anchor="trainer", correction="sequence_mask", correction_range=[0, 3]),
    "entropy": dict(entropy_coef=0.1),
    "temperature": dict(temperature=0.7, beta=0.1),
    "allowed": dict(use_allowed=True, temperature=1.3, beta=0.1),
    "mask_truncated": dict(mask_truncated=True),
    "sft": dict(objective="sft"),
}
FULL = DEFAULT | dict(anchor="trainer", entropy_coef=0.1, temperature=0.8, use_allowed=True)
# Ratios policy / sampler: cycled over tokens, or one per completion for the sequence-level cases.
TOKEN_RATIOS = [1.0, 1.24, 0.4, 3.6, 0.9, 1.6, 0.76, 6.0, 1.1]
GSPO_RATIOS = [1.05, 0.95, 1.0, 1.05, 0.95, 0.95, 1.0, 1.05]
SEQUENCE_RATIOS = [1.5, 4.0, 0.9, 0.5, 5.0, 1.0, 2.4, 0.7]


def logits(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def pick(rows, ids):
    return rows[torch.arange(len(ids)), torch.tensor(ids)]


def flatten(batch):
    return [(g["prompt_ids"], c) for g in batch["groups"] for c in g["completions"]]


def advantages(batch, kind):
    r = torch.tensor([[c["reward"] for c in g["completions"]] for g in batch["groups"]])
    size = r.shape[1]
    divisor = {
        "group_std": r.std(1, keepdim=True) + 1e-4,
        "batch_std": r.std() + 1e-4,
        "mean": 1.0,
        "rloo": (size - 1) / size,
    }[kind]
    return ((r - r.mean(1, keepdim=True)) / divisor).flatten()


def policy(model, prompt, completion, cfg):
    """Log-probability of each completion token, and the entropy it was drawn under."""
    z = logits(model, prompt + completion["ids"])[len(prompt) - 1 : -1] / cfg["temperature"]
    banned = torch.zeros_like(z, dtype=torch.bool)
    for t, ids in enumerate(completion["allowed"]):
        if cfg["use_allowed"] and ids is not None:
            banned[t] = True
            banned[t, ids] = False
    rows = z.masked_fill(banned, -math.inf).log_softmax(-1)
    return pick(rows, completion["ids"]), -(rows.exp() * rows.masked_fill(banned, 0)).sum(-1)


def invent_sampler(lp, completion, index, cfg):
    """Sampler log-probabilities that give the ratios listed above."""
    mask = torch.tensor(completion["mask"]).bool()
    shift = torch.tensor(
        [TOKEN_RATIOS[(2 * index + t) % len(TOKEN_RATIOS)] for t in range(len(lp))]).log()
    wobble = 0.05 * (shift - shift[mask].mean())  # sums to zero over the trained tokens
    if cfg["objective"] == "gspo":
        shift = wobble + math.log(GSPO_RATIOS[index])
    elif (cfg["correction"] or "").startswith("sequence"):
        shift = wobble + math.log(SEQUENCE_RATIOS[index]) / mask.sum()
    # A forced token has probability 1 for the sampler too, and no probability exceeds 1.
    return torch.where((lp == 0) | (lp - shift > 0), lp, lp - shift)


def token_losses(lp, sampler, ref, advantage, cfg):
    """The loss of each trained token of one completion."""
    if cfg["objective"] == "sft":
        return -lp
    old = sampler if cfg["anchor"] == "sampler" else lp.detach()
    token_ratio = (lp - old).exp()
    ratio = (lp - old).mean().exp().expand_as(lp) if cfg["objective"] == "gspo" else token_ratio
    cap = cfg["cap"] or math.inf
    if cfg["objective"] == "cispo":
        loss = -advantage * ratio.detach().clamp(max=cap) * lp
    elif advantage > 0:
        loss = -advantage * ratio.clamp(max=1 + cfg["eps_high"])
    else:
        loss = -advantage * ratio.clamp(1 - cfg["eps_low"], cap)
    if cfg["correction"]:
        level, action = cfg["correction"].split("_")
        u = ((old - sampler).sum() if level == "sequence" else old - sampler).exp()
        bounded = u.clamp(*cfg["correction_range"])
        loss = loss * (bounded if action == "truncate" else u * (bounded == u))
    k3 = (ref - lp).exp() - (ref - lp) - 1
    return loss + cfg["beta"] * (k3 * token_ratio if cfg["kl_times_ratio"] else k3)


def run_case(model, batch, cfg):
    """Leaves the gradients on the model and returns the case's numbers."""
    rows = flatten(batch)
    adv = advantages(batch, cfg["advantage"])
    masks = [
        torch.tensor(c["mask"]).bool() & (not (cfg["mask_truncated"] and c["truncated"]))
        for _, c in rows]
    tokens = sum(m.sum().item() for m in masks)
    out = dict(config=cfg, advantages=adv.tolist())
    total = 0
    for i, ((prompt, completion), m) in enumerate(zip(rows, masks)):
        with torch.no_grad(), getattr(model, "disable_adapter", contextlib.nullcontext)():
            ref, _ = policy(model, prompt, completion, cfg)
        lp, entropy = policy(model, prompt, completion, cfg)
        sampler = invent_sampler(lp.detach(), completion, i, cfg)
        series = dict(sampler_logprobs=sampler, logprobs=lp, ref_logprobs=ref, entropy=entropy)
        for key, values in series.items():
            out.setdefault(key, []).append(values.tolist())
        if not m.any():
            continue
        divisor = {
            "token": tokens,
            "sequence": len(rows) * m.sum(),
            "constant": len(rows) * batch["max_new_tokens"],
        }[cfg["aggregation"]]
        total = total + token_losses(lp[m], sampler[m], ref[m], adv[i], cfg).sum() / divisor
        total = total - cfg["entropy_coef"] * entropy[m].sum() / tokens
    model.zero_grad()
    total.backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()
    return out | dict(loss=total.item(), grad_norm=norm.item())


def run_adamw(model, batch, cfg, **settings):
    """Three steps, which change the model in memory."""
    tensors = [p for p in model.parameters() if p.requires_grad]
    settings |= dict(betas=(0.9, 0.999), weight_decay=0.1)
    optimizer = torch.optim.AdamW(tensors, **settings)
    out = dict(**settings, max_norm=1.0, losses=[], grad_norms=[])
    for _ in range(3):
        step = run_case(model, batch, cfg)
        out["losses"].append(step["loss"])
        out["grad_norms"].append(step["grad_norm"])
        torch.nn.utils.clip_grad_norm_(tensors, out["max_norm"])
        optimizer.step()
    return out
