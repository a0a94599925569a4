"""Replay: ``buffer`` stores and samples, ``history`` moves steps in bulk, and ``store`` holds a buffer of any class."""
