# %% [markdown]
# # Error bars for a fine-tuned model
#
# You have fine-tuned a transformer, and it is sure of everything. Can it learn doubt
# without further training?
#
# The model is `sentence-transformers/all-MiniLM-L6-v2`, which this script downloads
# from Hugging Face (90 MB). It needs `pip install ".[pretrained]"`. The task is to
# tell, from the first line of a docstring, which part of Python's standard library it
# comes from.

# %%
import importlib
import inspect

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import dkgp

TOPICS = {
    "system": ["os", "shutil", "tempfile", "subprocess"],
    "numbers": ["math", "cmath", "statistics", "random", "operator"],
    "text": ["string", "textwrap", "re", "difflib", "unicodedata", "codecs", "locale"],
    "code": ["inspect", "ast", "dis", "typing", "traceback"],
}
labelled = {
    inspect.getdoc(member).splitlines()[0]: label
    for label, names in enumerate(TOPICS.values())
    for module in map(importlib.import_module, names)
    for key, member in inspect.getmembers(module, inspect.isroutine)
    if not key.startswith("_") and inspect.getdoc(member)
}

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
sentences, labels = list(labelled), torch.tensor(list(labelled.values()))


def tokens(texts):
    return tokenizer(
        texts, padding=True, truncation=True, max_length=16, return_tensors="pt"
    )


torch.manual_seed(0)
order = torch.randperm(len(labels))
train, validation, test = (
    (tokens([sentences[i] for i in rows]), labels[rows])
    for rows in (order[:128], order[128:228], order[228:])
)

# %% [markdown]
# Fine-tune the last of its six layers and a new head, on 128 sentences, for too long.

# %%
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(TOPICS))
for frozen in model.bert.embeddings, model.bert.encoder.layer[:-1]:
    frozen.requires_grad_(False)
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.Adam(trained, 2e-3)
for step in range(80):
    rows = slice(32 * (step % 4), 32 * (step % 4 + 1))
    optimizer.zero_grad()
    batch = {key: value[rows] for key, value in train[0].items()}
    model(**batch, labels=train[1][rows]).loss.backward()
    optimizer.step()

# %% [markdown]
# One line adds the uncertainty. The inputs stay dicts, and frozen weights are left out.
# This model fits every training label, so the evidence would choose a poor prior; a
# hundred held-out sentences choose a good one.

# %%
post = dkgp.linearize(
    model, train, likelihood="categorical", validation_data=validation
)

with torch.no_grad():
    own = model.eval()(**test[0]).logits.softmax(1)
    results = {"fine-tuned": own, "with Laplace": post(test[0]).probs}
figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
for axes, (name, probs) in zip(panels, results.items(), strict=True):
    confidence, right = probs.max(1).values, probs.argmax(1) == test[1]
    loss = -probs[range(len(probs)), test[1]].log().mean()
    print(f"{name}: right {right.float().mean():.0%},", end=" ")
    print(f"confident {confidence.mean():.0%}, log loss {loss:.2f}")
    groups = [confidence[right], confidence[~right]]
    axes.hist(groups, bins=15, range=(0.25, 1), stacked=True, label=["right", "wrong"])
    axes.set(title=name, xlabel="probability of the chosen topic")
panels[0].set(ylabel="test sentences")
panels[0].legend()
plt.show()

# %% [markdown]
# The answers hardly change, but the confidence now matches how often they are right.
# `post(x, latent=True)` gives the logits with their standard deviations, and
# `dkgp.save(post, path)` keeps it all.
