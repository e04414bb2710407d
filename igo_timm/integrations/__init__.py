"""The adapters for timm, Transformers and a plain loop. Only they touch those libraries' private names."""
