# %% [markdown]
# # A pretrained network
#
# Can a few hundred sentences train a classifier that knows when a question is none of
# its business?
#
# The network is the sentence encoder `sentence-transformers/all-MiniLM-L6-v2`, which
# this script downloads from Hugging Face (90 MB). It needs
# `pip install ".[pretrained]"`; dkgp itself does not.
#
# The data is already on your machine: the first line of each docstring in four parts of
# Python's standard library.

# %%
import importlib
import inspect

import matplotlib.pyplot as plt
import numpy as np
from sklearn.model_selection import train_test_split
from transformers import AutoModel, AutoTokenizer

import dkgp

TOPICS = {
    "files": ["shutil", "glob", "tempfile", "os.path", "filecmp"],
    "maths": ["math", "cmath", "statistics"],
    "text": ["string", "textwrap", "re", "difflib", "unicodedata", "html"],
    "time": ["time", "calendar", "datetime"],
}
labelled = {
    inspect.getdoc(member).splitlines()[0]: topic
    for topic, names in TOPICS.items()
    for name in names
    for key, member in inspect.getmembers(importlib.import_module(name), callable)
    if not key.startswith("_") and inspect.getdoc(member)
}
print(len(labelled), "sentences")

# %% [markdown]
# The model and its tokenizer's results go in as they are. A sentence's features are the
# mean of its tokens' last hidden states, whatever it is padded to. The weights are
# frozen, so dkgp computes those features once.

# %%
NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
encoder = AutoModel.from_pretrained(NAME).requires_grad_(False)


def tokens(sentences):
    return tokenizer(sentences, padding=True, return_tensors="pt")


sentences, topics = list(labelled), list(labelled.values())
train, test, y, y_test = train_test_split(sentences, topics, random_state=0)
model = dkgp.DeepKernelClassifier(encoder).fit(tokens(train), y)
print(f"accuracy on held-out docstrings: {model.score(tokens(test), y_test):.0%}")

# %%
questions = [
    "Copy a folder and everything in it",
    "The logarithm of a number",
    "How many days are in this month?",
    "Wrap a long paragraph into lines",
    "A good recipe for onion soup",
    "Who won the match last night?",
]
probabilities = model.predict_proba(tokens(questions))

figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
ends = np.cumsum(probabilities, axis=1)
for label, width, end in zip(model.classes_, probabilities.T, ends.T, strict=True):
    axes.barh(questions, width, left=end - width, label=label)
axes.set(xlabel="probability", xlim=(0, 1))
axes.invert_yaxis()
figure.legend(loc="outside right center")
plt.show()

# %% [markdown]
# Questions about Python get a clear answer, and the others do not. To fine-tune, leave
# some or all of the weights unfrozen: dkgp then holds rows out, as it does for any
# network that it trains.
