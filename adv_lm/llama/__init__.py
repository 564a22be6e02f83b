"""The Llama-family body of a language model."""
