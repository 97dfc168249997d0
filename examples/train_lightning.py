"""Train a small GPT with Lightning's Trainer. Run it again with more steps, on any number of devices, to resume.

python examples/train_lightning.py --devices 2
"""

import argparse
from pathlib import Path

import lightning as pl
import torch
from corpus import draw_windows, read_text
from gpt import GPT, next_token_loss
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from sharded.integrations.lightning import ShardedStrategy


class LanguageModel(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = GPT()

    def training_step(self, windows: torch.Tensor) -> torch.Tensor:
        return next_token_loss(self.gpt, windows)

    def validation_step(self, windows: torch.Tensor) -> None:
        self.log("loss", next_token_loss(self.gpt, windows), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
    args = parser.parse_args()

    text = torch.tensor(list(read_text().encode()))
    training, validation = (DataLoader(draw_windows(text, seed, 8 * n, 65), 4) for seed, n in ((0, 20), (1, 1)))
    trainer = pl.Trainer(
        strategy=ShardedStrategy(stage=3),
        devices=args.devices,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(args.out, save_last=True)],
        logger=False,
    )
    trainer.fit(LanguageModel(), training, validation, ckpt_path="last")
    trainer.save_checkpoint(args.out / "export", storage_options={"format": "safetensors"})


if __name__ == "__main__":
    main()
