"""Usage: forgetful.py nothing|optimizer.  A stock script that resumes all but that."""

import os
import sys
import time

import torch
import torch._dynamo  # or the first rank would import it later, and then its warm parent again

forgotten = sys.argv[1]
path, done = f"{forgotten}.pt", 0
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
if os.path.exists(path):
    weights, moments, done = torch.load(path)
    model.load_state_dict(weights)
    if forgotten != "optimizer":
        optimizer.load_state_dict(moments)
for step in range(done + 1, 10**9):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    print(f"step {step}")
    if step % 5 == 0:
        torch.save([model.state_dict(), optimizer.state_dict(), step], f"{path}.new")
        os.replace(f"{path}.new", path)
    time.sleep(0.02)
