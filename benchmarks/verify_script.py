"""Trains a Llama of SmolLM2-135M's shape with AdamW. It saves after step 1, and again after STEPS more."""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

save, last = Path(sys.argv[1], "last.pt"), 1 + int(sys.argv[2])
torch.manual_seed(0)
sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
model = LlamaForCausalLM(LlamaConfig(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

done = 0
if save.exists():
    saved = torch.load(save)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
    del saved

for step in range(done + 1, last + 1):
    tokens = torch.randint(sizes["vocab_size"], (1, 16), generator=torch.Generator().manual_seed(step))
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in (1, last):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, save)
