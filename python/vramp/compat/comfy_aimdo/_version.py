"""The version of comfy-aimdo whose interface this is."""

__version__ = version = "0.6.2"
__version_tuple__ = version_tuple = (0, 6, 2)
