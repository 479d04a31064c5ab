"""`declop.from_function`: an op whose methods run an unchanged `torch.autograd.Function` with a stand-in for `ctx`."""
