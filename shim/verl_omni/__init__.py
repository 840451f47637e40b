"""VeRL-Omni's module names, served by covey. There are only launchers here, and what users' own files import."""

from covey import __version__ as _covey_version

__version__ = f"0+covey.{_covey_version}"  # it follows a snapshot of VeRL-Omni, not a release
