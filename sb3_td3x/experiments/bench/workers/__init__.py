"""What runs in a contestant's process.

That process imports this folder as a package of its own, so the imports within it are relative. It can then time
another commit of ``sb3_td3x``, and a peer's process holds nothing of ours.
"""
