"""Collecting experience, so that every stored transition really happened and every step is stored.

``wrappers``   the layers of a vector env
``stream``     steps the env, checks what comes out, and sees it as the buffer should
``bookmark``   tells whether an env is still where a run left it, and brings a new one there
``algorithm``  SB3's off-policy loop, on top of these
"""
