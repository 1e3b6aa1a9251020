# %% [markdown]
# # A formulation in a spreadsheet
#
# My ingredients must add up to 100%, some must not meet, and the lab keeps its results
# in a spreadsheet. How do I search for a stable cream with a pH of 5.5?
#
# A made-up cream stands in for the laboratory.

# %%
import matplotlib.pyplot as plt
import numpy as np

import dkgp
from dkgp import bo

rng = np.random.default_rng(0)


def measure(row):
    emulsifier = row["lecithin"] + 1.5 * row["wax"]
    miss = ((row["oil"] - 28) / 18) ** 2 + ((emulsifier - row["oil"] / 4) / 5) ** 2
    stability = 100 * np.exp(-miss - ((row["heat"] - 85) / 40) ** 2)
    acidity = 7 - 0.9 * row["acid"] - 0.03 * row["lecithin"]
    return round(stability + rng.normal(), 1), round(acidity + rng.normal(0, 0.03), 2)


# %% [markdown]
# The balance weighs in steps, and water makes up the rest. We want only one of the two
# emulsifiers, and wax does not melt below 65 °C.

# %%
parts = {
    "water": bo.Real(40, 90, step=0.5),
    "oil": bo.Real(5, 45, step=1),
    "lecithin": bo.Real(0, 12, step=0.5),
    "wax": bo.Real(0, 12, step=0.5),
    "acid": bo.Real(0, 3, step=0.5),
}
space = parts | {"heat": bo.Real(40, 75, step=5)}
rules = [
    bo.Linear(dict.fromkeys(parts, 1), equals=100),
    bo.AtMost(1, of=["lecithin", "wax"]),
    bo.Forbid({"wax": (0.5, 12), "heat": (40, 60)}),
]
goals = {"stability": "maximize", "pH": bo.Target(5.5)}
search = bo.Optimizer(space, directions=goals, rules=rules, random_state=0)

search.ask(6)
search.to_frame().to_csv("cream.csv", index=False)
print(search.to_frame())

# %% [markdown]
# The lab fills in the file, and `sync` reads it back. In the first week one pH is not
# measured, one batch splits, and one is not made yet.


# %%
def fill_in(path):
    sheet = dkgp.read_csv(path).astype(dict.fromkeys(goals, float))
    for i, row in sheet[sheet.stability.isna() & (sheet.failed == 0)].iterrows():
        sheet.loc[i, list(goals)] = measure(row)
    return sheet


sheet = fill_in("cream.csv")
sheet.loc[1, "pH"] = np.nan
sheet.loc[2, "failed"] = 1
sheet.loc[5, list(goals)] = np.nan
search.sync(sheet)
print(len(search.history), "results, and", len(search.pending), "pending")

# %% [markdown]
# A slip is refused by its row and column, and changes nothing.

# %%
slip = sheet.astype(object)
slip.loc[3, "oil"] = "2O"
try:
    search.sync(slip)
except ValueError as error:
    print(error)

# %% [markdown]
# We go on for five weeks. After two of them a hotter bath arrives, so we widen the
# space. Every result is kept.

# %%
for week in range(5):
    if week == 2:
        search.set_space(space | {"heat": bo.Real(40, 95, step=5)})
    search.ask(6)
    search.to_frame().to_csv("cream.csv", index=False)
    search.sync(fill_in("cream.csv"))
dkgp.save(search, "cream.dkgp")

dkgp.plot.front(search, ("pH", "stability"))
plt.show()

# %% [markdown]
# The front holds the creams that no other beats on both counts. We take the most stable
# of those that are near enough to the pH.

# %%
near = [one for one in search.best if abs(one.value["pH"] - 5.5) < 0.15]
point, value = max(near, key=lambda one: one.value["stability"])
print(point, value, sep="\n")

# %% [markdown]
# The [manual](../campaigns.md) lists the rules, and what `sync` makes of each kind of
# row.
