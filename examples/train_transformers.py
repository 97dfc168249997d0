"""Fine-tune a pretrained language model with ShardedTrainer. No rank ever holds the whole model.

torchrun --standalone --nproc-per-node=2 examples/train_transformers.py
"""

import argparse

import torch
from corpus import draw_windows, read_text
from transformers import AutoTokenizer, TrainingArguments, default_data_collator

from sharded.integrations.transformers import ShardedTrainer, from_pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--out", default="runs/transformers")
    args = parser.parse_args()

    arguments = TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(read_text(), verbose=False).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in draw_windows(tokens, 0, 256, 64)]

    model = from_pretrained(args.model, dtype=torch.float32, stage=3)
    trainer = ShardedTrainer(model, arguments, default_data_collator, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
