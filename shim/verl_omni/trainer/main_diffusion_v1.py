"""`python -m verl_omni.trainer.main_diffusion_v1`: the same as `main_diffusion`."""

import sys

from covey import launchers


def main() -> None:
    launchers.train("verl_omni.trainer.main_diffusion_v1", sys.argv[1:])


if __name__ == "__main__":
    main()
