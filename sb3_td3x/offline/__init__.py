"""Logged data: ``fields`` checks it, ``transitions`` stores it, ``datasets`` reads Minari's, and ``loop`` learns."""
