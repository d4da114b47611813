"""Three steps of TRL's DPO, against a model that took the same: `trl_dpo.py MODEL PAIRS TRAINED`."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

name, pairs, trained = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model, start, ours = (AutoModelForCausalLM.from_pretrained(it) for it in (name, name, trained))
rows = [json.loads(line) for line in Path(pairs).read_text().splitlines()]
# As text, so that a reply ends with its end token, and not with the template's line break after that.
for row in rows:
    asked = [{"role": "user", "content": row["prompt"]}]
    row["prompt"] = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)

with tempfile.TemporaryDirectory() as folder:
    settings = DPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        logging_steps=1,
        max_steps=3,
        per_device_train_batch_size=len(rows),
        beta=0.2,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        adam_epsilon=1.0,
        max_grad_norm=1e9,
    )
    data = Dataset.from_list(rows)
    trainer = DPOTrainer(model, start, settings, train_dataset=data, processing_class=tokenizer)
    trainer.train()

with torch.no_grad():
    weights = zip(model.parameters(), start.parameters(), ours.parameters(), strict=True)
    worst = max(float((own - theirs).norm() / (theirs - first).norm()) for theirs, first, own in weights)
print(json.dumps({"steps": trainer.state.log_history[:3], "worst_error": worst}))
