"""The errors that sources raise."""


class SourceError(ValueError):
    """A source cannot be read as it was given. The message names the source and the remedy."""


class OutsidePicture(SourceError):
    """A region does not fit a picture."""
