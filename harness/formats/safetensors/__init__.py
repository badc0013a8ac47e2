"""Weights in safetensors files, as Transformers loads them."""
