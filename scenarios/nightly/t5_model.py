"""A small T5, for t5.yaml."""

import torch
from torch import nn
from transformers import T5Config, T5ForConditionalGeneration


class T5(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "num_heads": 4, "vocab_size": 47}
        self.inner = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes))

    def forward(self, ids):
        return self.inner(input_ids=ids, labels=ids).loss


def tokens(step, size):
    return (torch.randint(1, 47, (size, 8)),)
