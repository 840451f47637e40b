"""`python -m verl.trainer.main_ppo`: PPO, GRPO and their kin."""

import sys

from covey import launchers


def main() -> None:
    launchers.train("verl.trainer.main_ppo", sys.argv[1:])


if __name__ == "__main__":
    main()
