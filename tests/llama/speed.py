"""speed.py PATCHED UNPATCHED: microseconds a token in two llama-servers, as HOST:PORT, for each kind of request.

Each figure is the mean of two runs of $TOKENS tokens, in ABBA order, after a run that warms both servers up.
"""

import os
import sys

from server import complete

TOKENS = int(os.environ.get("TOKENS", "512"))
# Long enough to fill the window of the penalties, with tokens that all differ.
PROMPT = [i * 13 % 32000 + 1000 for i in range(int(os.environ.get("PROMPT", "8192")))]
REQUESTS = {
    "defaults": {},
    "top-p 0.95 alone": {"top_k": 0, "min_p": 0, "top_p": 0.95},
    "temperature alone": {"top_k": 0, "min_p": 0, "top_p": 1},
    "min-p 0.05 alone": {"top_k": 0, "top_p": 1},
    "temperature 0, no top-k": {"top_k": 0, "temperature": 0},
    "repeat penalty over 8,192": {"repeat_penalty": 1.1, "repeat_last_n": 8192},
    "1,200 biases": {"logit_bias": [[i * 37 + 5, i % 13 - 4] for i in range(1200)]},
    "DRY": {"dry_multiplier": 0.8},
    # The server takes no grammar with ignore_eos, so the array is too long to end.
    "a JSON schema": {
        "json_schema": {"type": "array", "minItems": TOKENS, "items": {"enum": ["calm", "tired", 42]}},
        "ignore_eos": False,
    },
}


def microseconds(address: str, ask: dict) -> float:
    common = {"prompt": PROMPT, "n_predict": TOKENS, "ignore_eos": True, "seed": 1}
    timings = complete(address, common | ask)["timings"]
    assert timings["predicted_n"] == TOKENS, timings
    return 1000 * timings["predicted_ms"] / TOKENS


patched, unpatched = sys.argv[1:]
print("| request | CPU sampling | upstream | with `-bs` | upstream |\n|---|--:|--:|--:|--:|")
for name, settings in REQUESTS.items():
    cells = []
    for on_backend in (False, True):
        ask = settings | {"backend_sampling": on_backend}
        order = (patched, unpatched, patched, unpatched, unpatched, patched)
        _, _, a, b, c, d = (microseconds(address, ask) for address in order)
        cells += [(a + d) / 2, (b + c) / 2]
    print(f"| {name} | " + " | ".join(f"{cell:,.0f}" for cell in cells) + " |", flush=True)
