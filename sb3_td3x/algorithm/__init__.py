"""Learning from replayed transitions: the rule, and the learner that applies it."""
