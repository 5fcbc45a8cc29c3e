"""Why the fast path may not serve a model or a call."""


class Unsupported(ValueError):
    """The model is of a kind that fastdecode doesn't know. `patch` refuses it."""


class Obstacle(Exception):
    """Something about the model as it is now, or about this call, keeps it off the fast path. Stock code runs."""


class UnknownParameter(Obstacle):
    """The model holds a parameter that its family's reader didn't find."""
