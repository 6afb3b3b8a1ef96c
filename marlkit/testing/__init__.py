"""Checks and probe environments, for testing plugins."""

import lazy_loader

# The names are listed in __init__.pyi. A worker that needs only a probe need not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
