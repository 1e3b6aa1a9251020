# %% [markdown]
# # Classification
#
# How sure is a classifier, and is it unsure because the classes overlap or because it
# has seen nothing like this?
#
# The data is 178 wines of three cultivars (Forina and colleagues, through
# scikit-learn). Two columns let us draw it.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import dkgp

table, cultivar = load_wine(return_X_y=True, as_frame=True)
X = table[["alcohol", "flavanoids"]]
y = cultivar.map({0: "first", 1: "second", 2: "third"})
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

model = dkgp.GPClassifier().fit(X_train, y_train)
loss = log_loss(y_test, model.predict_proba(X_test))
print(f"accuracy {model.score(X_test, y_test):.0%}, log loss {loss:.2f}")

# %% [markdown]
# `predict_proba` says how likely each class is. `predict_dist(X, latent=True)` says how
# well the model knows the logits behind those probabilities.

# %%
alcohol, flavanoids = np.meshgrid(np.linspace(9, 17, 70), np.linspace(0, 7, 70))
grid = pd.DataFrame({"alcohol": alcohol.ravel(), "flavanoids": flavanoids.ravel()})
logits = model.predict_dist(grid, latent=True)
maps = {
    "probability of the likeliest class": model.predict_proba(grid).max(axis=1),
    "standard deviation of the logits": logits.std.mean(axis=1),
}

figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
for axes, (title, values) in zip(panels, maps.items(), strict=True):
    heights = values.reshape(alcohol.shape)
    figure.colorbar(
        axes.contourf(alcohol, flavanoids, heights, levels=12, cmap="Greys", alpha=0.6)
    )
    for label in model.classes_:
        axes.scatter(*X_train[y_train == label].to_numpy().T, s=14, label=label)
    axes.set(title=title, xlabel="alcohol (%)", ylabel="flavanoids")
panels[0].legend(title="cultivar")
plt.show()

# %% [markdown]
# On a boundary inside the data, the probability is low but the logits are well known:
# the classes really overlap. Away from the data the logits are uncertain, and that is
# where a new label would teach the most.
