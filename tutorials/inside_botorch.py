# %% [markdown]
# # Inside BoTorch
#
# I have my own BoTorch loop. How do I put a dkgp model in it?
#
# We tune the `gamma` of a support vector machine on scikit-learn's handwritten digits
# (Alpaydin and Kaynak). BoTorch maximises, and so do we: the score is the
# cross-validated accuracy.

# %%
import matplotlib.pyplot as plt
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.optim import optimize_acqf
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

import dkgp

torch.manual_seed(0)
images, digits = load_digits(return_X_y=True)


def accuracy(points):
    machines = [SVC(gamma=10 ** point.item()) for point in points]
    scores = [cross_val_score(m, images[:300], digits[:300], cv=3) for m in machines]
    return torch.tensor([folds.mean() for folds in scores])


bounds = torch.tensor([[-6.0], [-1.0]], dtype=torch.float64)  # the logarithm of gamma
x = torch.tensor([[-5.7], [-4.6], [-2.3], [-1.4]], dtype=torch.float64)
y = accuracy(x)

# %% [markdown]
# `as_botorch` takes any fitted regressor. There is nothing to normalise or standardise:
# inputs and outputs stay in their own units.

# %%
regressor = dkgp.GPRegressor(warm_start=True).fit(x, y)
model = dkgp.bo.as_botorch(regressor)

grid = torch.linspace(-6, -1, 200, dtype=torch.float64)[:, None, None]
_, (top, bottom) = plt.subplots(2, figsize=(7, 5), sharex=True, layout="constrained")
dkgp.plot.fit(regressor, x, y, margin=0.08, ax=top).set(xlabel="", ylabel="accuracy")
with torch.no_grad():
    sample = PathwiseThompsonSampling(model)(grid)
    top.plot(grid.flatten(), sample, "C1", linewidth=1, label="a Thompson sample")
    bottom.plot(grid.flatten(), LogExpectedImprovement(model, y.max())(grid).exp())
top.legend(fontsize="small")
bottom.set(xlabel="log₁₀ gamma", ylabel="expected improvement")
plt.show()

# %% [markdown]
# The loop is BoTorch's usual one, here with two points at a time. To use another
# family, change only the regressor.

# %%
for _ in range(2):
    function = qLogNoisyExpectedImprovement(dkgp.bo.as_botorch(regressor.fit(x, y)), x)
    new, _ = optimize_acqf(
        function, bounds, q=2, num_restarts=4, raw_samples=64, options={"maxiter": 20}
    )
    x, y = torch.cat([x, new]), torch.cat([y, accuracy(new)])
gamma = 10 ** x[y.argmax()].item()
print(f"best accuracy {y.max():.1%} at gamma = {gamma:.1e}, after {len(y)} fits")

# %% [markdown]
# `dkgp.bo.minimize` and `dkgp.bo.Optimizer` run such a loop for you; see the
# [manual](../optimization.md).
