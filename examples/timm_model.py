"""A timm model with torch's own loader, loss, optimizer and scheduler: `python examples/timm_model.py`."""

import timm
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

from polytrain import Device, Trainer, metrics

digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
train, val = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2], torch.manual_seed(0))
loader = DataLoader(train, batch_size=64, shuffle=True, drop_last=True)

model = timm.create_model("test_resnet", in_chans=1, num_classes=10)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=4 * len(loader))

trainer = Trainer(
    model,
    loss=torch.nn.CrossEntropyLoss(),
    optimizer=(optimizer, scheduler),
    metrics={"accuracy": metrics.Accuracy()},
    device=Device(channels_last=True),
    out="runs/timm",
)
result = trainer.fit(loader, val=DataLoader(val, batch_size=128), epochs=4, resume=True)
print(f"accuracy {result.metrics['val/accuracy']:.3f}")
