"""Pretrained models of GPT-2's or Llama's design, in the format of `transformers`."""
