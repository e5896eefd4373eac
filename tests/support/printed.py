"""What the package shows of itself, in a form to compare."""

import inspect


def reported(output):
    """The lines of `report`, by label."""
    return {label: text.strip() for label, _, text in (line.partition(":") for line in output.splitlines())}


def signature(function):
    """Without annotations, and as text, in which the order of keywords counts and 0 is not False."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
