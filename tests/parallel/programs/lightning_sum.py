"""Trains one weight for one step with Lightning. Rank r's gradient is r + 1."""

import os

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, _batch: torch.Tensor) -> torch.Tensor:
        return self.weight * (self.global_rank + 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    accelerator="cpu",
    max_steps=1,
    barebones=True,
)
model = Model()
trainer.fit(model, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.zeros(8))))
total = round(-model.weight.item() * trainer.world_size)
print(f"rank {trainer.global_rank}: sum {total}\n", end="", flush=True)
