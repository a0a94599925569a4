"""Replay: ``buffer`` stores and samples, ``transfer`` takes over saved buffers, and ``access`` serves any class."""
