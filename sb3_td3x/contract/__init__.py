"""SB3's side of the model: what its base classes, its callbacks and users' subclasses rely on.

These are the bases of ``TD3X``. They keep no state of their own, apart from the networks.

``attributes``  SB3's attributes, each a view of the part that owns it
``hooks``       SB3's loop, with the hooks that subclasses override
``files``       saving, loading and copying, with what a subclass adds
"""
