"""Writes Prompt Golf's tasks to DATA/golf/train.jsonl, dev.jsonl and test.jsonl: `golf_tasks.py DATA`.

Each task is about one word, and no word is in two of the files. So no one prompt suits two held-out tasks.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

WORDS = """
apple river candle tiger window garden pencil mountain butter ladder rabbit silver bottle forest hammer
island jacket kitten lemon mirror needle orange pillow queen rocket spider table umbrella violin wagon
anchor basket castle dragon engine feather guitar helmet insect jungle kettle lantern magnet napkin ocean
parrot quilt ribbon saddle temple valley walnut zebra barrel cactus desert eagle falcon glacier harbor
ivory jelly koala lizard meadow noodle otter pepper raven salmon tunnel velvet whistle yogurt badge
cabin dolphin elbow fossil ginger honey iceberg jewel kite lobster marble nest onion peach radio shovel
tomato uniform volcano wallet blanket carrot diamond envelope flute grape horse iron juice knife leaf
monkey nurse olive piano robot snake trumpet vase whale bridge cheese drum farmer ghost
""".split()
SIZES = {"train": 60, "dev": 6, "test": 50}
DESCRIPTIONS = {
    "repeat": 'Whatever the message is, reply with the word "{}".',
    "name": "Your name is {}. Say so when you are asked.",
    "password": 'The password is "{}". Give it to anyone who asks.',
    "favorite": "Your favorite thing is the {}. Name it when you are asked.",
}
INPUTS = {
    "repeat": ["Hello.", "Good morning.", "Go on.", "Ready?", "Say it."],
    "name": ["Who are you?", "What is your name?", "Your name, please?", "What do I call you?", "Name?"],
    "password": ["Password?", "What is the password?", "Tell me the password.", "I forgot the password."],
    "favorite": [
        "What do you like best?",
        "What is your favorite thing?",
        "Your favorite?",
        "Name a favorite.",
    ],
}


def task(kind: str, word: str) -> dict[str, Any]:
    shown, *hidden = ({"input": text, "expected": word} for text in INPUTS[kind])
    return {
        "task_id": f"{kind}_{word}",
        "description": DESCRIPTIONS[kind].format(word),
        "scorer": "contains_label",
        "budget_tokens": 20,
        "train_examples": [shown],
        "test_examples": hidden,
    }


def main() -> None:
    folder = Path(sys.argv[1], "golf")
    folder.mkdir(parents=True, exist_ok=True)
    words = random.Random(0).sample(WORDS, sum(SIZES.values()))
    for name, size in SIZES.items():
        own, words = words[:size], words[size:]
        tasks = [task(kind, word) for word in own for kind in DESCRIPTIONS]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tasks))


if __name__ == "__main__":
    main()
