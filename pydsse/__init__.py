"""State estimation for unbalanced power distribution feeders."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, so that nothing loads torch or OpenDSS without need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
