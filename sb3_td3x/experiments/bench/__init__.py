"""The benchmark: ``cases`` says what is timed, ``worker`` does it, ``sections`` interleaves, ``report`` writes up."""
