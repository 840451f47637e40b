"""`covey data math`, at the path and with the flags of verl's script."""

from covey.data import math, script

if __name__ == "__main__":
    script.main(math.prepare, default_out="~/data/math")
