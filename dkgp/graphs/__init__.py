"""Internal: a graph with features at its nodes, products with its adjacency matrix, and kernels between its nodes."""

from dkgp.graphs.adjacency import Adjacency
from dkgp.graphs.graph import Graph, check_graph
from dkgp.graphs.matrices import LowRank, NodeMatrix, Whole

__all__ = ["Adjacency", "Graph", "LowRank", "NodeMatrix", "Whole", "check_graph"]
