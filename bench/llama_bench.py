"""Tokens a second in llama.cpp, for the rows of `rollcage bench decode`, each at its best settings.

usage: python llama_bench.py PROGRAM MODEL PROMPT_TOKENS NEW_TOKENS REPEATS    (the last line printed is JSON)

`llama-batched-bench` feeds random tokens and samples nothing, so the file needs no tokenizer.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM


def convert(model: Any, path: Path, kind: str) -> None:
    config = model.config
    assert config.model_type == "llama", "only Llama-family models are converted"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        name, weight = names.get_name(name, try_suffixes=[".weight"]), weight.detach()
        if weight.dim() == 1:
            writer.add_tensor(name, weight.float().numpy())
        elif kind == "f16":
            writer.add_tensor(name, weight.half().numpy())
        else:
            raw = weight.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(program: str, path: Path, flash: str, prompt: str, new: str) -> dict[str, float]:
    threads = str(os.cpu_count())
    command = [program, "-m", str(path), "-t", threads, "-tb", threads, "-fa", flash, "-kvu", "-pps"]
    command += ["-c", str(int(prompt) + 64 * int(new)), "-npp", prompt, "-ntg", new, "-npl", "1,16,64"]
    done = subprocess.run([*command, "--output-format", "jsonl"], capture_output=True, text=True)
    rows = [json.loads(line) for line in (done.stdout + done.stderr).splitlines() if line.startswith('{"')]
    if len(rows) != 3:
        sys.exit(f"{program} failed:\n{done.stderr[-2000:]}")
    rates = {f"sampling_{row['pl']}": row["speed_tg"] for row in rows}
    return {"prefill": max(row["speed_pp"] for row in rows), **rates}


def main() -> None:
    program, name, prompt, new, repeats = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("f16", "bf16"):
            convert(model, Path(folder, kind), kind)

        def run(settings: tuple[str, str]) -> dict[str, float]:
            return measure(program, Path(folder, settings[0]), settings[1], prompt, new)

        runs = {settings: [run(settings)] for settings in itertools.product(("f16", "bf16"), ("on", "off"))}
        rows = next(iter(runs.values()))[0]
        best = {row: max(runs, key=lambda settings: runs[settings][0][row]) for row in rows}
        for settings in set(best.values()):
            runs[settings] += [run(settings) for _ in range(int(repeats) - 1)]
    result = {
        row: {
            "rates": [rates[row] for rates in runs[kind, flash]],
            "settings": f"{kind}, flash attention {flash}",
        }
        for row, (kind, flash) in best.items()
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
