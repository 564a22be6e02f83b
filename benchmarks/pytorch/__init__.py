"""The same models, as a good PyTorch user would write them. Nothing else imports torch."""
