"""`python -m verl_omni.trainer.main_diffusion`: FlowGRPO, DiffusionNFT, DPO and their kin."""

import sys

from covey import launchers


def main() -> None:
    launchers.train("verl_omni.trainer.main_diffusion", sys.argv[1:])


if __name__ == "__main__":
    main()
