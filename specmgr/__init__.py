"""Tune IREE models, and keep their tuning specs linked, valid and alive.

The public Python interface is `specmgr.api`. Every other module is internal.
"""

__version__ = "0.3.0.dev0"
