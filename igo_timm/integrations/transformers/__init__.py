"""The adapter for the Trainer of Transformers."""
