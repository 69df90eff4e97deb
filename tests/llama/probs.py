"""probs.py PATCHED UNPATCHED: two llama-servers, as HOST:PORT, list the same candidates for `n_probs`."""

import math
import sys

from server import complete

LENGTH, TOP = 24, 5
# It is hot enough to draw tokens from outside the list, whose probability is worked out another way.
ASK = {"prompt": "The lighthouse keeper", "n_predict": LENGTH, "n_probs": TOP, "seed": 1, "temperature": 1.5}

ours, upstream = (complete(address, ASK)["completion_probabilities"] for address in sys.argv[1:])
assert len(ours) == LENGTH
unlisted, worst = 0, 0.0
for a, b in zip(ours, upstream, strict=True):
    assert len(a["top_logprobs"]) == TOP
    unlisted += all(a["id"] != entry["id"] for entry in a["top_logprobs"])
    for x, y in zip([a, *a["top_logprobs"]], [b, *b["top_logprobs"]], strict=True):
        # llama.cpp sums the whole row in single precision.
        assert x["id"] == y["id"] and math.isclose(x["logprob"], y["logprob"], abs_tol=1e-3), (x, y)
        worst = max(worst, abs(x["logprob"] - y["logprob"]))
assert unlisted > 0
print(f"{LENGTH} tokens, {unlisted} of them unlisted: the same ids, and log-probabilities within {worst:.1e}")
