# %% [markdown]
# # A laboratory loop
#
# Each experiment takes a day, some fail, and my computer is off in between. Which
# should I run next?
#
# A made-up reaction stands in for the laboratory. Its yield is noisy, and depends on
# the temperature, the amount of catalyst and the solvent. Above 110 °C the mixture
# boils over, and there is nothing to measure.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import dkgp

rng = np.random.default_rng(0)


def experiment(temperature, catalyst, solvent):
    if temperature > 110:
        return np.nan
    optima = {"water": (60, 55), "ethanol": (85, 90), "toluene": (100, 70)}
    ideal, peak = optima[solvent]
    miss = ((temperature - ideal) / 45) ** 2 + np.log10(catalyst / 0.3) ** 2 / 3
    return peak * np.exp(-miss) + rng.normal()


# %% [markdown]
# A tuple is a range, and a list is a choice. The catalyst spans three powers of ten, so
# it gets a log scale.

# %%
space = {
    "temperature": (20, 130),
    "catalyst": dkgp.bo.Real(0.01, 10, log=True),
    "solvent": ["water", "ethanol", "toluene"],
}
optimizer = dkgp.bo.Optimizer(space, directions="maximize", random_state=0)
dkgp.save(optimizer, "campaign.dkgp")

# %% [markdown]
# Each morning we open the file, ask for three experiments, and print a work sheet. Each
# evening we open the file again and enter the results. The settings may be rounded, and
# a failure is an empty cell.

# %%
for _ in range(7):
    optimizer = dkgp.load("campaign.dkgp")
    sheet = pd.DataFrame(optimizer.ask(3)).round({"temperature": 0, "catalyst": 4})
    dkgp.save(optimizer, "campaign.dkgp")

    sheet["yield"] = [experiment(*row) for row in sheet.itertuples(index=False)]

    optimizer = dkgp.load("campaign.dkgp")
    optimizer.tell(sheet, sheet["yield"])
    dkgp.save(optimizer, "campaign.dkgp")
print(sheet.round(2))

# %%
dkgp.plot.convergence(optimizer).set_ylabel("yield (%)")
plt.show()

# %% [markdown]
# The best reading was partly luck. `recommend` goes by the surrogate, which has seen
# the neighbouring readings too. The true optimum is 90%, in ethanol at 85 °C with 0.3
# of catalyst.

# %%
choices = {"best reading": optimizer.best, "recommended": optimizer.recommend()}
for name, (point, value) in choices.items():
    settings = "in {solvent} at {temperature:.0f} °C with {catalyst:.2f}"
    print(f"{name}: {value:.1f}%", settings.format(**point))

dkgp.plot.surrogate(optimizer)[0].set_ylabel("yield (%)")
plt.show()

# %% [markdown]
# Each panel varies one setting about the best point. Where the band is wide, little has
# been tried. The [manual](../optimization.md) adds constraints, several objectives and
# fixed pools of candidates.
