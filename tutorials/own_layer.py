# %% [markdown]
# # Your own layer
#
# How do I add a layer to a deep kernel machine?
#
# A [deep kernel machine](../machines.md)'s layer maps one Gram matrix to the next. It
# gets three blocks: between the inducing points (`ii`), between data and inducing
# points (`ti`), and of each data point with itself (`t`). It gives new blocks, and a
# penalty. This one adds a learned constant to all three, as a network's bias would.


# %%
import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import nile

import dkgp
from dkgp import kernels, models


class Bias(models.MachineLayer):
    def __init__(self):
        super().__init__()
        self.log_size = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, blocks):
        return blocks._make(block + self.log_size.exp() for block in blocks), 0.0


river = nile.load_pandas().data  # the flow at Aswan (Cobb 1978)
x = torch.tensor(river[["year"]].to_numpy())
flow = torch.tensor(river.volume.to_numpy())
machine = models.DeepKernelMachine(
    models.InputLayer(x[::5], lengthscale=30.0, center=1920.0),
    [bias := Bias(), models.KernelLayer(kernels.ArcCosine()), models.GramLayer(20)],
    models.OutputLayer(20, level=flow.mean(), scale=flow.std()),
    dkgp.likelihoods.Gaussian(flow.var().item() / 2, learned=True),
    n_rows=len(x),
)
history = dkgp.train(machine, (x, flow), max_iter=150, learning_rate=0.05)
print(f"the loss fell from {history.loss[0]:.2f} to {history.loss[-1]:.2f}")
print(f"the bias is {bias.log_size.exp():.2f}")

predicted = machine.posterior(x, flow)(x)
plt.plot(x, flow, ".", color="grey")
plt.plot(x, predicted.mean)
plt.fill_between(x[:, 0], *predicted.interval(0.95), alpha=0.2)
plt.gca().set(xlabel="year", ylabel="volume")
plt.show()

# %% [markdown]
# The new blocks must again be parts of one positive semi-definite matrix. To save a
# model that holds your own classes, see [Saving](../saving.md#your-own-modules).
