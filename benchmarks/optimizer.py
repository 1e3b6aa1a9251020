"""Why dkgp has its own L-BFGS: evaluations and time beside torch's, on the same loss from the same start."""

import argparse
import time

import numpy as np
import torch
from common import Report, splits

import dkgp


def ours(model: dkgp.models.ExactGP, data: tuple[torch.Tensor, ...]) -> int:
    return dkgp.train(model, data).evaluations


def torchs(model: dkgp.models.ExactGP, data: tuple[torch.Tensor, ...]) -> int:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.LBFGS(parameters, max_iter=200, tolerance_change=1e-3, line_search_fn="strong_wolfe")

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        try:
            loss = model.loss(*data)
        except ValueError:  # the line search has stepped to where the kernel overflows
            return torch.tensor(1e10)
        loss.backward()
        return loss

    optimizer.step(closure)
    return optimizer.state[parameters[0]]["func_evals"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    report = Report("optimizer", parser.parse_args().write)
    for name in "yacht", "boston", "energy", "concrete":
        runs: dict[object, list[list[float]]] = {ours: [], torchs: []}
        for split in splits(name)[:5]:
            data = torch.tensor(split.x_train), torch.tensor(split.y_train)
            for side in ours, torchs:
                model, began = dkgp.models.ExactGP.for_data(*data), time.perf_counter()
                runs[side].append([side(model, data), time.perf_counter() - began, model.loss(*data).item()])
        (count, seconds, _), (their_count, their_seconds, _) = (np.median(run, axis=0) for run in runs.values())
        gain = np.mean(np.array(runs[torchs])[:, 2] - np.array(runs[ours])[:, 2])
        report.row(
            set=name,
            evaluations=count,
            torch_evaluations=their_count,
            speedup=their_seconds / seconds,
            nats_gained=gain,
        )


if __name__ == "__main__":
    main()
