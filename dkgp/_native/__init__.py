"""Internal: all that is compiled at run time. `DKGP_NATIVE=0` turns it off.

`builder` compiles a C file at first use. Each C file has a ctypes loader of the same name, whose callers fall back on
torch operations where it cannot be built. `keops` imports KeOps, which runs a compiler of its own, and
`keops_first` makes that come before GPyTorch.
"""
