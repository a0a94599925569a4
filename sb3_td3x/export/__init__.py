"""Policies as files that run without TD3X.

``controller``  the policy as one module, from the env's observations to the env's actions
``formats``     that module as ONNX or as a ``torch.export`` program
``writer``      makes the file, and checks it against ``predict``
"""
