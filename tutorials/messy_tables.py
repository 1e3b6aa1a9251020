# %% [markdown]
# # Messy tables
#
# My data came out of a spreadsheet, with labels, gaps and a skewed target. What must I
# clean first?
#
# Usually nothing. The data is eleven firms' yearly investment (Grunfeld 1958, through
# statsmodels). We punch some holes in it, and save it as a German spreadsheet would:
# with a title, semicolons and decimal commas.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
from sklearn.model_selection import train_test_split
from statsmodels.datasets import grunfeld

import dkgp
from dkgp import metrics

clean = grunfeld.load_pandas().data
clean.loc[clean.sample(12, random_state=1).index, "capital"] = None
rows = clean.to_csv(sep=";", decimal=",", index=False, na_rep="n/a")
text = "Investment in millions of 1947 dollars\n\n" + rows
Path("firms.csv").write_text(text, encoding="utf-8-sig")
print(text[:170])

# %%
table = dkgp.read_csv("firms.csv")
inputs, target = table.drop(columns="invest"), table["invest"]
X, X_test, y, y_test = train_test_split(inputs, target, random_state=0)

# %% [markdown]
# Investment runs from 1 to 1,500, and its scatter grows with it. A plain model has one
# noise level for all firms, and predicts negative investment for the small ones. A
# *warp* fits the model on another scale, and converts every answer back. The plain fit
# notices its own failure, and its warning says what to try.

# %%
for warp in None, "learned":
    model = dkgp.GPRegressor(warp=warp).fit(X, y)
    dist = model.predict_dist(X_test)
    density = metrics.log_density(dist, y_test)
    below_zero = (dist.interval(0.95)[0] < 0).mean()
    print(f"warp={warp}: log density {density:.2f};", end=" ")
    print(f"{below_zero:.0%} of the intervals reach below zero")

# %% [markdown]
# The summary says how each column was read, and what was learned of it. A column
# matters when its spread is not small beside its lengthscale.

# %%
print(model.summary())

# %% [markdown]
# Slices show the effect of one column at a time, here for one firm.

# %%
dkgp.plot.slices(model, X, ["value", "capital", "year"], at={"firm": "IBM"})
plt.show()

# %% [markdown]
# The bands widen towards values that IBM never had. The [manual](../tables.md) says
# what happens to dates, to labels that were never seen, and to cells that could mean
# two things.
