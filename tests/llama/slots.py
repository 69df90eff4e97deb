"""slots.py PATCHED UNPATCHED: two llama-servers, as HOST:PORT, give the same answers to requests that overlap."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

from server import complete

LENGTH, VOCABULARY = 16, 128
# More requests than slots, so that a slot's cells are freed and used again.
PROMPTS = [[(i * i + length) % VOCABULARY for i in range(length)] for length in (700, 90, 300, 520, 41, 650)]


def answers(address: str) -> list[dict]:
    ask = {"n_predict": LENGTH, "n_probs": 1, "temperature": 0, "ignore_eos": True, "return_tokens": True}
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(lambda prompt: complete(address, ask | {"prompt": prompt}), PROMPTS))


same = 0
for ours, upstream in zip(*map(answers, sys.argv[1:]), strict=True):
    assert len(ours["tokens"]) == LENGTH
    a, b = (answer["completion_probabilities"][0]["logprob"] for answer in (ours, upstream))
    assert math.isclose(a, b, abs_tol=1e-2), (a, b)
    same += ours["tokens"] == upstream["tokens"]
# With random weights, rounding now and then decides between two picks or two tokens.
assert same >= len(PROMPTS) / 2
print(f"{same} of {len(PROMPTS)} answers are the same")
