import sys
from pathlib import Path

import torch

checkpoint = Path(sys.argv[1]) / "last.pt"
torch.manual_seed(0)
batches = torch.randn(12, 4, 8)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20)

done = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]

for step, batch in enumerate(batches, start=done + 1):
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if step % 3 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, checkpoint)
