"""The Transformer body of a language model."""
