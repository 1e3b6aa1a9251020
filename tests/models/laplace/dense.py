"""The linearised network's covariances from dense Jacobians, by autograd alone."""

import torch

EXACT = ["full", "functional", "lowrank"]
PRECISION = 2.0


def jacobian(network, outputs, names):
    """`(outputs, weights)`."""
    weights = [network.get_parameter(name) for name in names]
    rows = (torch.autograd.grad(f, weights, retain_graph=True, materialize_grads=True) for f in outputs.flatten())
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def ggn(network, outputs, loss, names):
    """Jᵀ H J, where H is the Hessian of the summed `loss` in the outputs."""
    hessian = torch.autograd.functional.hessian(loss, outputs.detach(), vectorize=True).view(outputs.numel(), -1)
    return (j := jacobian(network, outputs, names)).T @ hessian @ j


def covariance(curvature, query, structure="full"):
    """That of the outputs whose Jacobian is `query`."""
    curvature = curvature.diag().diag() if structure == "diag" else curvature
    return query @ torch.linalg.solve(curvature + PRECISION * torch.eye(len(curvature)).double(), query.T)


def evidence(network, curvature, loss, names):
    """The Laplace approximation, given the summed loss."""
    norm = sum(network.get_parameter(name).square().sum() for name in names)
    return (-loss - (PRECISION * norm + (curvature / PRECISION + torch.eye(len(curvature))).logdet()) / 2).detach()
