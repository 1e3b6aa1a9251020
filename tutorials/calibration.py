# %% [markdown]
# # Calibration under shift
#
# My model held up on test rows. Will it hold up on new kinds of row, and how do I mend
# it if not?
#
# The data is the weekly CO₂ at Mauna Loa (Keeling and Whorf, through statsmodels). The
# task is to predict a week's reading from the two before it and the season. We train on
# the 1960s, and use the model in the 1990s, when the level is far higher. The fit warns
# that its noise varies with the season, which matters little beside that shift.

# %%
import copy

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.model_selection import train_test_split
from statsmodels.datasets import co2

import dkgp
from dkgp import metrics

ppm = co2.load_pandas().data.co2
lagged = {"last": ppm.shift(1), "before": ppm.shift(2)}
weeks = pd.DataFrame(lagged | {"day": ppm.index.day_of_year, "ppm": ppm}).dropna()
train, usual = train_test_split(weeks["1960":"1969"], random_state=0)
few, shifted = train_test_split(weeks["1990":"1999"], train_size=60, random_state=0)
columns = ["last", "before", "day"]

model = dkgp.GPRegressor().fit(train[columns], train.ppm)


def report(name, model, rows):
    dist = model.predict_dist(rows[columns])
    error = metrics.rmse(dist, rows.ppm)
    inside = metrics.coverage(dist, rows.ppm, 0.9)
    width = metrics.interval_width(dist, 0.9)
    print(
        f"{name:<22} RMSE {error:5.2f};",
        f"90% intervals hold {inside:4.0%}, {width:5.2f} ppm wide",
    )


report("the 1960s", model, usual)
report("the 1990s", model, shifted)

# %% [markdown]
# ## Does it know that it does not know?
#
# Its variance splits into noise, and an *epistemic* part that more data would remove.
# That part needs no targets, so it can be watched while the model is in use. The AUROC
# is the chance that a new kind of row gets more of it than a usual one.

# %%
then, now = model.predict_dist(usual[columns]), model.predict_dist(shifted[columns])
for name, dist in ("the 1960s", then), ("the 1990s", now):
    split = metrics.uncertainty(dist)
    share = (split.epistemic / split.total).mean()
    print(f"{name}: {share:.0%} of the variance is epistemic")
print(f"it tells the two apart with an AUROC of {metrics.shift_auroc(then, now):.2f}")

# %% [markdown]
# ## Mend it
#
# The model notices the shift, but its error bars do not grow enough. With sixty
# labelled weeks of the new kind there are three remedies. `calibrate` rescales the
# error bars, `conformalize` gives intervals with a guarantee, and `partial_fit` learns
# from the new rows. The first two give a new model, but `partial_fit` changes its own,
# so it gets a copy.

# %%
mended = {
    "calibrated": dkgp.calibrate(model, few[columns], few.ppm),
    "conformal": dkgp.conformalize(model, few[columns], few.ppm),
    "with the new rows": copy.copy(model).partial_fit(few[columns], few.ppm),
}
for name, one in mended.items():
    report(name, one, shifted)

dkgp.plot.calibration({"as trained": model} | mended, shifted[columns], shifted.ppm)
plt.show()

# %% [markdown]
# Here the means themselves are off. One factor cannot mend that, so the calibrated
# intervals are too narrow at some levels and too wide at others. The conformal ones
# hold at every level. Only learning makes them narrow again. No remedy works without
# rows of the new kind: a conformal guarantee from the 1960s says nothing of the 1990s.
