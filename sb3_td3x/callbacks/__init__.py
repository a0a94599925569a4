"""Callbacks for ``learn()``: keeping a checkpoint, and measuring overestimation."""
