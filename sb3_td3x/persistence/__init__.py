"""Files: writing format 2, and reading it, format 1 and SB3's own without running their code. See docs/files.md.

``files``      names, and writes that are whole or not at all
``archive``    the zip, its arrays, and what to call a damaged one
``classes``    which classes a file may name, and how they are found
``schedules``  a schedule as a table
``encoding``, ``decoding``  values to and from JSON
``pickles``    reads a pickle as the same JSON, with nothing in it called
``format1``, ``format2``    the fields of each
``bounds``     what a file may make the networks allocate or write
``reading``, ``writing``    whole models, checkpoints and buffers
"""
