"""Policies as files that run without TD3X.

``controller``  the policy as one module, from the env's observations to the env's actions
``formats``     that module as ONNX or as a ``torch.export`` program
``opsets``      an ONNX model in the oldest terms that can express it
``header``      that module as C
``c_text``      the fixed text of a header, and the spelling of names and numbers in it
``writer``      makes the file, and checks it against ``predict``
"""
