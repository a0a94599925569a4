"""What can go wrong in a study."""


class StudyError(Exception):
    """A mistake in the study file, or a conflict with stored results."""


class RunError(Exception):
    """What stopped one run, in words."""
