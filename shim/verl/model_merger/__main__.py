"""A checkpoint -> a folder that Transformers loads."""

import sys

from covey import launchers

if __name__ == "__main__":
    launchers.merge_model(sys.argv[1:])
