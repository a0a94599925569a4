"""Collecting experience, so that every stored transition really happened and every step is stored.

``usage``        counts the steps and resets of an env, whoever makes them
``checks``       names what an env gets wrong
``source``       steps the envs beneath all of SB3's wrappers
``stream``       steps through those wrappers, and gives each transition as the buffer should hold it
``episodes``     records the episodes in progress, and plays them again in a new env
``position``     tells whether an env is where a run left it, and brings it there
``exploration``  the warm-up's actions, and the noise
``collector``    all of these, for one model
"""
