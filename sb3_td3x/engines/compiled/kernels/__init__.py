"""The numba kernels of the compiled engine, from the bottom up.

``memory`` and ``vectors``  the few operations that numba lacks, as portable LLVM code
``product``                 one matrix product that skips zeros
``elementwise``             activations, Adam and Polyak averaging
``passes``                  passes over whole networks
``patches``                 convolutions
``arithmetic``              what a recording needs between the networks
``interpreter``             one thread's share of an instruction
``team``                    the entry point, which runs a program and hands its shares to threads
``cache``                   compiles the entry point, or loads it

Kernels take addresses, not arrays, so that one compilation serves every shape and a call costs under a microsecond.
They check no bounds: the tests surround every buffer with guard values.
"""
