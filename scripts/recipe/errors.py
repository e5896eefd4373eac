"""The two ways in which a build stops."""


class BuildError(Exception):
    """The build cannot go on."""


class CannotCompile(BuildError):
    """This machine cannot build the CUDA variant; the portable ones are still possible."""
