# %% [markdown]
# # Gram matrices that learn
#
# A kernel says which rows are alike. What if nobody knows that in advance?
#
# The data is made up. The label is whether two columns have the same sign, and eighteen
# more columns are noise.

# %%
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import dkgp

X = np.random.default_rng(0).normal(size=(2000, 20))
y = X[:, 0] * X[:, 1] > 0
X, y, X_test, y_test = X[:1000], y[:1000], X[1000:], y[1000:]

# %% [markdown]
# ## A fixed kernel, and a learned one
#
# With infinite regularisation a deep kernel machine is an ordinary network of infinite
# width, whose kernel treats all directions alike. With less, each layer's Gram matrix
# may move to where the labels want it.

# %%
machines = {
    "infinite width": dkgp.DeepKernelMachineClassifier(
        regularization=float("inf"), n_inducing=64, max_iter=200
    ),
    "deep kernel machine": dkgp.DeepKernelMachineClassifier(n_inducing=64),
}
for name, machine in machines.items():
    print(f"{name:20} test accuracy {machine.fit(X, y).score(X_test, y_test):.1%}")

# %% [markdown]
# Take test rows, and sort them by the quadrant of those two columns. Each picture shows
# which rows a layer finds alike, once what all rows share has been taken out.


# %%
def show(axis, gram, title):
    centred = gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean()
    lengths = np.sqrt(np.diag(centred))
    axis.set(title=title, xticks=[], yticks=[])
    correlation = centred / np.outer(lengths, lengths)
    return axis.imshow(correlation, vmin=-1, vmax=1, cmap="RdBu_r")


rows = X_test[:160][np.lexsort((X_test[:160, 0] > 0, y_test[:160]))]
figure, axes = plt.subplots(1, 3, figsize=(9, 3), layout="constrained")
image = show(axes[0], rows @ rows.T, "input")
for axis, (name, machine) in zip(axes[1:], machines.items(), strict=True):
    show(axis, machine.gram_matrices(rows)[-1], name)
figure.colorbar(image, ax=axes, label="correlation")
plt.show()

# %% [markdown]
# At infinite width the last hidden layer sees the same noise as the input does. The
# machine's sees four quadrants.
#
# ## Layer by layer
#
# The convolutional machine does the same for images. These are the handwritten digits
# of Alpaydin and Kaynak, which come with scikit-learn. The pictures are of unseen
# digits, sorted from 0 to 9.

# %%
digits = load_digits()
images, labels = digits.images[:, None], digits.target
resnet = dkgp.DeepKernelMachineClassifier(architecture="resnet", depth=2, max_iter=250)
resnet.fit(images[::2], labels[::2])
print(f"test accuracy {resnet.score(images[1::2], labels[1::2]):.1%}")

unseen = images[1:400:2][np.argsort(labels[1:400:2])]
figure, axes = plt.subplots(1, 5, figsize=(11, 2.4), layout="constrained")
titles = [f"convolution {i}" for i in (1, 2, 3, 4)] + ["after pooling"]
for axis, gram, title in zip(axes, resnet.gram_matrices(unseen), titles, strict=True):
    image = show(axis, gram, title)
figure.colorbar(image, ax=axes, label="correlation")
plt.show()

# %% [markdown]
# Each layer is shown averaged over the image. The ten blocks on the diagonal, one for
# each digit, grow clearer with depth. The [manual](../machines.md) has the options.
