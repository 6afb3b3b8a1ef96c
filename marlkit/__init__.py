"""Train, pre-train, fine-tune and certify cooperative multi-agent policies."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so that
# `marlkit --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
