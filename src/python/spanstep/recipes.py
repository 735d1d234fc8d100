"""A class for each recipe, with the options and defaults that the library declares."""

from ._options import Recipe, classes_of

_classes = classes_of(Recipe, __name__)
globals().update(_classes)
__all__ = list(_classes)
