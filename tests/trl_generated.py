"""Takes a step of TRL's SFT trainer on one file, and of its DPO trainer on another.

Usage: trl_generated.py MODEL SFT.jsonl PREFERENCE.jsonl

Prints how many rows each trainer holds.
"""

import math
import sys

from datasets import load_dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

model, *files = sys.argv[1:]
counts = []
for file, (trainer_class, config_class) in zip(files, [(SFTTrainer, SFTConfig), (DPOTrainer, DPOConfig)]):
    rows = load_dataset("json", data_files=file, split="train", cache_dir="cache")
    settings = config_class("trl", use_cpu=True, bf16=False, report_to=[], max_steps=1, save_strategy="no")
    trainer = trainer_class(model, args=settings, train_dataset=rows)
    loss = trainer.train().training_loss
    assert math.isfinite(loss) and loss > 0, loss
    counts.append(len(trainer.train_dataset))
print(counts)
