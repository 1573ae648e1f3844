"""Turn recorded decisions into a policy that people can trust."""

import lazy_loader

# The names in __init__.pyi resolve on first use, so that importing the package costs neither torch nor Ray.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
