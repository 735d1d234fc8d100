"""A class for each rule, with the options and defaults that the library declares."""

from ._options import Rule, classes_of

_classes = classes_of(Rule, __name__)
globals().update(_classes)
__all__ = list(_classes)
