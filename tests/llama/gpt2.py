"""gpt2.py NAME FOLDER LOGITS.npy: downloads a small model, and saves its logits at each token of a sentence."""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, trimmed the wick, and wrote the weather in his log: "
    "wind from the west, 3 ships seen."
)

name, folder, logits = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
with torch.no_grad():
    np.save(logits, model(**tokenizer(TEXT, return_tensors="pt")).logits[0].float().numpy())

# Saving it again drops the mask buffers, which llama.cpp's converter refuses.
tokenizer.save_pretrained(folder)
model.save_pretrained(folder)
