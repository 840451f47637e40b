"""`covey data gsm8k`, at the path and with the flags of verl's script."""

from covey.data import gsm8k, script

if __name__ == "__main__":
    script.main(gsm8k.prepare, default_out="~/data/gsm8k")
