"""What GRPOTrainer makes of the replies that a run logged.

Usage: trl_rewards.py MODEL ROWS.jsonl SAMPLES.jsonl [FUNCTION WEIGHT]...

Prints, for each sample, each function's reward and then their weighted sum.
It takes only the ids from a sample.
"""

import json
import sys
from pathlib import Path

import trl.rewards
from agents import rewards
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

model, rows_file, samples_file, *terms = sys.argv[1:]
rows = [json.loads(line) for line in Path(rows_file).open()]
samples = [json.loads(line) for line in Path(samples_file).open()]
known = vars(rewards) | {name: getattr(trl.rewards, name) for name in trl.rewards.__all__}
functions = [eval(name, known) for name in terms[::2]]
settings = GRPOConfig("trl", use_cpu=True, report_to=[], reward_weights=list(map(float, terms[1::2])))
trainer = GRPOTrainer(model, functions, settings, train_dataset=Dataset.from_list(rows))

by_id = {row["id"]: row for row in rows}
inputs = [by_id[sample["dataset_item_id"]] for sample in samples]
ids = [sample["extra"]["ids"] for sample in samples]
completions = trainer.processing_class.batch_decode(ids, skip_special_tokens=True)
if not isinstance(rows[0]["prompt"], str):
    completions = [[{"role": "assistant", "content": text}] for text in completions]
found = trainer._calculate_rewards(inputs, [row["prompt"] for row in inputs], completions, ids)
sums = (found * trainer.reward_weights).nansum(dim=1)
table = [[*own, total] for own, total in zip(found.tolist(), sums.tolist())]
print(json.dumps(table).replace("NaN", "null"))
