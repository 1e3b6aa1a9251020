# %% [markdown]
# # Your own kernel or layer
#
# None of the kernels says what I know. How do I write one?
#
# The Nile's flow at Aswan dropped abruptly around 1899 (Cobb 1978, through statsmodels). A smooth kernel must blur
# that. A *change* kernel adds a step of unknown size at an unknown year: k(x, x′) = variance · s(x) s(x′), where s is a
# sigmoid.

# %%
import gpytorch
import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import nile

import dkgp
from dkgp import kernels, models


class Change(gpytorch.kernels.Kernel):
    def __init__(self):
        super().__init__()
        self.place = torch.nn.Parameter(torch.tensor(-0.5))
        self.log_variance = torch.nn.Parameter(torch.tensor(0.0))

    def forward(self, x1, x2, diag=False, **_):
        first, second = (torch.sigmoid(40 * (x - self.place)) for x in (x1, x2))
        return self.log_variance.exp() * ((first * second).sum(-1) if diag else first @ second.mT)


# %% [markdown]
# Any GPyTorch kernel will do. It sees standardised inputs and targets, so starting values near 1 are right, and every
# `Parameter` is fitted. It then works in sums and products, and with every solver.

# %%
river = nile.load_pandas().data
X, y = river[["year"]], river.volume
_, panels = plt.subplots(1, 2, figsize=(11, 3.6), sharey=True, layout="constrained")
for axes, (name, kernel) in zip(
    panels, {"smooth": kernels.RBF(), "with a change": kernels.RBF() + Change()}.items(), strict=True
):
    model = dkgp.GPRegressor(kernel).fit(X, y)
    print(f"{name}: leave-one-out log density {dkgp.metrics.log_density(model.leave_one_out(), y):.2f}")
    dkgp.plot.fit(model, X, y, margin=0, ax=axes).set_title(name)
plt.show()

# %% [markdown]
# ## A layer
#
# A [deep kernel machine](../machines.md)'s layer maps one Gram matrix to the next. It gets three blocks: between the
# inducing points (`ii`), between data and inducing points (`ti`), and of each data point with itself (`t`). It gives
# new blocks, and a penalty. This one adds a learned constant to all three, as a network's bias would.


# %%
class Bias(models.MachineLayer):
    def __init__(self):
        super().__init__()
        self.log_size = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, blocks):
        return blocks._make(block + self.log_size.exp() for block in blocks), 0.0


x, flow = torch.tensor(X.to_numpy()), torch.tensor(y.to_numpy())
machine = models.DeepKernelMachine(
    models.InputLayer(x[::5], lengthscale=30.0, center=1920.0),
    [bias := Bias(), models.KernelLayer(kernels.ArcCosine()), models.GramLayer(20)],
    models.OutputLayer(20, level=flow.mean(), scale=flow.std()),
    dkgp.likelihoods.Gaussian(flow.var().item() / 2, learned=True),
    n_rows=len(x),
)
history = dkgp.train(machine, (x, flow), max_iter=150, learning_rate=0.05)
print(f"the loss fell from {history.loss[0]:.2f} to {history.loss[-1]:.2f}, and the bias is {bias.log_size.exp():.2f}")
print("the flow in 1890 and 1910:", machine.posterior(x, flow)([[1890.0], [1910.0]]).mean.round().tolist())

# %% [markdown]
# The new blocks must again be parts of one positive semi-definite matrix. To save a model that holds your own classes,
# see [Saving](../saving.md#your-own-modules).
