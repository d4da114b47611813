"""Writes a model of Qwen3.5-0.8B's shape, with random weights and another model's tokenizer.

usage: python qwen3_5_shape.py TOKENIZER FOLDER        (the last line printed is JSON)
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig


def main() -> None:
    source, folder = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(source)
    config = Qwen3_5TextConfig(
        vocab_size=248_320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(json.dumps({"folder": folder, "parameters": model.num_parameters()}))


if __name__ == "__main__":
    main()
