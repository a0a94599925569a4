"""The fast engine: MLPs on the CPU in float32, run by numba kernels in the memory of the torch modules.

``support``               what the kernels can serve. It alone needs no numba: importing the rest loads the kernels.
``tables``, ``workspace`` the modules' memory and scratch memory, described to the kernels
``program``               lists of instructions for the kernels
``stack``                 calls of the MLPs as autograd functions, and their optimiser's step
``networks``              what a procedure calls in place of the actor and the critics
``recorder``              turns a procedure into one program, with ``lowering`` and ``tape``
``extraction``            features extractors in a recording
``convolution``           the layers of SB3's CNN on the kernels
``engine``, ``predictor`` the two ways in
"""
