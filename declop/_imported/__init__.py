"""The ops of `torch.ops` as classes: what `declop.ops` hands out."""
