"""Logged data: ``fields`` checks it, ``transitions`` stores it, and ``datasets`` reads Minari's."""
