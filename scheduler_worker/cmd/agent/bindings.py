"""Imports libvirt-python, which is an optional dependency. `libvirt` is None without it."""

try:
    import libvirt
except ImportError:
    libvirt = None

__all__ = ["HAS_LIBVIRT", "libvirt"]

HAS_LIBVIRT = libvirt is not None
