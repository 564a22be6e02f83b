"""Pretrained models of GPT-2's design, in the format of Hugging Face's `transformers`."""
