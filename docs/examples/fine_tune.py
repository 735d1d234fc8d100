"""Fine-tunes SmolLM2-135M in little memory: python fine_tune.py TEXT_FILE FOLDER [STEPS]"""

import sys
from pathlib import Path

import spanstep
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M"
text_file, folder, *steps = sys.argv[1:]

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer(Path(text_file).read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 128, 128)]
held_out = max(1, min(32, len(rows) // 10))

model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
optimizer = spanstep.torch.Optimizer(
    model,
    spanstep.AdamW(lr=1e-4),
    state_dtype="i8",
    half_weights="stochastic",
    step_in_backward=True,
)
arguments = transformers.TrainingArguments(
    folder,
    max_steps=int(steps[0]) if steps else 100,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    max_grad_norm=0,  # Clipping needs all gradients at once.
    use_cpu=True,
)
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=rows[held_out:],
    eval_dataset=rows[:held_out],
    optimizers=(optimizer, None),
)
trainer.train()  # It ends with a checkpoint in the folder.
print(f"Validation loss: {trainer.evaluate()['eval_loss']:.4f}")
