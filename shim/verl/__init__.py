"""verl's module names, served by covey. There are only launchers here, and what users' own files import."""

from covey import __version__ as _covey_version

__version__ = f"0.10.0+covey.{_covey_version}"  # the verl whose commands and maths it follows
