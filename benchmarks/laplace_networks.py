"""`linearize` on a graph network for molecules, and the files and times of a transformer with LoRA adapters."""

import argparse
import csv
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Report, data_file, scores, standard_error
from torch import nn

import dkgp

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SPLITS, WIDTH = 5, 24


def molecule(smiles: str, wavelength: str) -> Any:
    from rdkit import Chem
    from torch_geometric.data import Data

    parsed = Chem.MolFromSmiles(smiles)
    atoms = [[a.GetAtomicNum(), a.GetDegree(), a.GetTotalNumHs(), a.GetIsAromatic()] for a in parsed.GetAtoms()]
    edges = torch.tensor(Chem.GetAdjacencyMatrix(parsed)).nonzero().T
    return Data(x=torch.tensor(atoms), edge_index=edges, y=torch.tensor([[(float(wavelength) - 380) / 60]]))


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.atoms, self.others = nn.Embedding(54, WIDTH), nn.Linear(3, WIDTH)
        self.layers, self.head = nn.ModuleList(GCNConv(WIDTH, WIDTH) for _ in range(3)), nn.Linear(WIDTH, 1)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        from torch_geometric.nn import global_add_pool

        h = self.atoms(x[:, 0]) + self.others(x[:, 1:].float())
        for layer in self.layers:
            h = h + nn.functional.silu(layer(h, edge_index))
        return self.head(global_add_pool(h, batch) / 20)


def molecules(report: Report) -> None:
    from torch_geometric.loader import DataLoader

    with data_file("molecules/photoswitch.csv").open() as file:
        graphs = [molecule(**row) for row in csv.DictReader(file)]
    forms = {"kron": {}, "functional": {"structure": "functional"}, "diag": {"structure": "diag"}}
    forms["last layer, full"] = {"weights": "last_layer", "structure": "full"}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in forms}
    for seed in range(SPLITS):
        torch.manual_seed(seed)
        shuffled = [graphs[i] for i in torch.randperm(len(graphs))]
        test, train = next(iter(DataLoader(shuffled[:78], 78))), list(DataLoader(shuffled[78:], 64))
        optimizer = torch.optim.AdamW((network := GraphNetwork()).parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200 * len(train))
        for batch in 200 * train:
            optimizer.zero_grad()
            nn.functional.mse_loss(network(batch.x, batch.edge_index, batch.batch), batch.y).backward()
            optimizer.step(), schedule.step()
        for name, options in forms.items():
            began = time.process_time()
            dist, seconds = dkgp.linearize(network, train, **options)(test), time.process_time() - began
            found = scores(60 * test.y[:, 0].numpy(), 60 * dist.mean.numpy(), 60 * dist.std.numpy())
            runs[name].append(found | {"cpu_seconds": seconds})
    for name, each in runs.items():
        means = {key: float(np.mean([run[key] for run in each])) for key in each[0]}
        report.row(form=name, standard_error=standard_error([run["ll"] for run in each]), **means)


def adapted(kind: str, task: str, labels: int) -> Any:
    """Rank 4 on the queries and values of the last two layers. Sizes and times do not need them trained."""
    import peft
    import transformers

    base = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(MODEL, num_labels=labels)
    options = {"target_modules": ["query", "value"], "layers_to_transform": [4, 5], "init_lora_weights": False}
    return peft.get_peft_model(base, peft.LoraConfig(task_type=task, r=4, **options))


def adapters(report: Report) -> None:
    torch.manual_seed(0)
    x = {"input_ids": torch.randint(1000, 30000, (32, 20))}
    network, path = adapted("Sequence", "SEQ_CLS", 2), Path(tempfile.mkdtemp()) / "model.dkgp"
    for structure in "kron", "diag":
        post = dkgp.linearize(network, (x, torch.arange(32) % 2), "categorical", "all", structure, 1.0)
        with warnings.catch_warnings(action="ignore"):
            dkgp.save(post, path)
        whole = path.stat().st_size / 1e6
        dkgp.save(post, path, include_frozen=False)
        small, loaded = path.stat().st_size / 1e6, dkgp.load(path, network=adapted("Sequence", "SEQ_CLS", 2))
        gap = (loaded(x).probs - post(x).probs).abs().max().item()
        report.row(structure=structure, whole_mb=whole, small_mb=small, gap=gap)
        report.target("under a tenth of the whole file, with the same predictions", small < whole / 10 and gap < 1e-5)
    path.unlink(), path.parent.rmdir()
    network = adapted("Token", "TOKEN_CLS", 9)
    for weights, name in ("last_layer", "last layer"), ("all", "adapters and last layer"):
        began = time.process_time()
        post = dkgp.linearize(network, (x, x["input_ids"] % 9), "categorical", weights, prior_precision=1.0)
        fitted = time.process_time()
        post({"input_ids": x["input_ids"][:8]})
        report.row(weights=name, fit=(fitted - began) / 32, predict=(time.process_time() - fitted) / 8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["molecules", "adapters"])
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report = Report(f"laplace_{options.part}", options.write)
    {"molecules": molecules, "adapters": adapters}[options.part](report)
    report.finish()
