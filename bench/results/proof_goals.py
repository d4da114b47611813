"""Prints Coq goals that take several steps each, after some worked proofs: `proof_goals.py SEED COUNT`."""

import json
import random
import sys

# In several orders, so that copying one does not do.
WORKED = [
    ["1 + 1 = 2", "B", "A"],
    ["A", "2 * 3 = 6"],
    ["B", "A", "4 + 3 = 7", "A"],
    ["5 * 2 = 10", "3 + 6 = 9", "B"],
    ["B", "8 + 1 = 9", "2 * 2 = 4"],
    ["7 * 1 = 7", "A"],
]


def statement(parts: list[str]) -> str:
    return "forall A B : Prop, A -> B -> " + " /\\ ".join(parts)


def worked_proof(number: int, parts: list[str]) -> str:
    steps = ["reflexivity." if "=" in part else "assumption." for part in parts]
    proof = " ".join([*(f"split. {step}" for step in steps[:-1]), steps[-1]])
    return f"Theorem t{number} : {statement(parts)}.\nProof. intros. {proof} Qed.\n\n"


def part(chance: random.Random) -> str:
    a, b = chance.randint(1, 9), chance.randint(1, 9)
    return chance.choice(["A", "B", f"{a} + {b} = {a + b}", f"{a} * {b} = {a * b}"])


def main() -> None:
    seed, count = map(int, sys.argv[1:])
    chance = random.Random(seed)
    goals: list[list[str]] = []
    while len(goals) < count:
        parts = [part(chance) for _ in range(chance.randint(3, 4))]
        if parts not in goals + WORKED:
            goals.append(parts)
    opening = "".join(worked_proof(number, parts) for number, parts in enumerate(WORKED))
    for goal in map(statement, goals):
        row = {
            "language": "coq",
            "prompt": "Theorems in Coq, with their proofs.",
            "preamble": f"{opening}Theorem goal : {goal}.\nProof.",
            "theorem": "goal",
            "statement": goal,
        }
        print(json.dumps(row))


if __name__ == "__main__":
    main()
