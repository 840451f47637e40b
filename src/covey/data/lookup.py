"""The quickstart's task: find one person's number among three. A 135M model can learn it in minutes on a CPU."""

import random

from covey.data.readers import Record

NAMES = ("Tom", "Anna", "Sam", "Lucy", "Ben", "Mary")
NUM_TRAIN, NUM_VALIDATION = 2000, 100


def generate() -> tuple[list[Record], list[Record]]:
    """Training and validation problems. They are the same in every run, and no set of facts appears twice."""
    generator = random.Random(0)
    problems: dict[frozenset[tuple[str, int]], tuple[str, int]] = {}
    while len(problems) < NUM_TRAIN + NUM_VALIDATION:
        facts = list(zip(generator.sample(NAMES, 3), generator.sample(range(10, 100), 3), strict=True))
        asked, answer = generator.choice(facts)
        listing = ", ".join(f"{name} has {count}" for name, count in facts)
        question = f"Apples: {listing}. How many does {asked} have? Reply with the number only."
        problems[frozenset(facts)] = question, answer
    records: list[Record] = [
        (
            f"the lookup task, problem {number}",
            {
                "data_source": "covey/lookup",
                "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}],
                "reward_model": {"ground_truth": str(answer)},
            },
        )
        for number, (question, answer) in enumerate(problems.values(), start=1)
    ]
    return records[:NUM_TRAIN], records[NUM_TRAIN:]
