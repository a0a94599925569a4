"""The fast engine: MLPs on the CPU in float32, run by numba kernels in the memory of the torch modules.

``support`` says what it can serve and needs no numba. Importing ``networks`` loads the kernels, or compiles them.
"""
